"""The provider that runs anywhere torch does."""

from kvattn.providers.torch.provider import TorchProvider

__all__ = ["TorchProvider"]
