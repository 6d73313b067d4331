"""Verification of drafts."""

import json

import pytest
import torch
from sglang.kernels.ops.speculative import spec_tree

from kvattn.integrations.sglang.batch import parents
from tests.integrations import models
from tests.integrations.sglang import drafts, graph_hooks
from tests.integrations.sglang.harness import answer, assert_matches, assert_refused
from tests.integrations.sglang.latent_models import MODELS


@pytest.mark.parametrize(
    ("kind", "graphs"),
    [("deepseek_v3", []), ("gemma2", [graph_hooks.install])],
    ids=["latent", "in a window, through the graph hooks"],
)
def test_a_tree_of_drafts_gives_plain_decodings_answer(saved, kind, graphs):
    model = saved(kind, **MODELS.get(kind, {}))
    prompts = models.prompts(5, 60, 22)  # the last passes the window among its drafts
    texts = [
        model.generate(torch.tensor([prompt]), max_new_tokens=8, do_sample=False)[0].tolist() for prompt in prompts
    ]
    results = answer(
        model.name_or_path,
        prompts,
        plugins=[drafts.install, *graphs],
        environment={drafts.VARIABLE: json.dumps(texts)},
        speculative_algorithm="NGRAM",
        speculative_num_draft_tokens=len(drafts.PARENTS),
        speculative_ngram_max_bfs_breadth=2,
        page_size=1,
    )
    assert_matches(model, prompts, results)
    assert [result["meta_info"]["spec_verify_ct"] for result in results] == [2, 2, 2]  # for seven tokens


@pytest.mark.parametrize("layout", [spec_tree.TreeMaskMode.FULL_MASK, spec_tree.TreeMaskMode.QLEN_ONLY], ids=str)
def test_parents_are_read_from_the_mask_that_eagle_builds_with_a_request_of_padding(layout):
    # Two steps of two candidates. The second step's are 2 and 3 under candidate 0, and 4 and 5 under candidate 1.
    expanded, chosen = torch.tensor([[-1, 0, 1]] * 2), torch.tensor([[0, 1, 2, 4], [0, 1, 4, 5]])
    cached, full = torch.tensor([7, 3]), layout == spec_tree.TreeMaskMode.FULL_MASK
    mask = torch.ones(5 * (10 * full + 2 * 5), dtype=torch.bool)
    positions, *links = torch.full((4, 2, 5), -1)
    spec_tree.sgl_build_tree_kernel_triton(expanded, chosen, cached, mask, positions.view(-1), *links, 2, 2, 5, layout)
    *real, padding = parents(mask, torch.tensor([7, 3, 1]), 5, covers_cached=full).view(3, 5).tolist()
    assert real == [[-1, 0, 0, 1, 2], [-1, 0, 0, 2, 2]]
    assert all(-1 <= parent < node for node, parent in enumerate(padding))


def test_a_draft_model_is_told_to_take_another_backend(saved, capfd):
    folder = saved("llama").name_or_path
    message = "--speculative-draft-attention-backend triton"
    assert_refused(capfd, message, folder, plugins=[drafts.install], **drafts.from_a_model(folder))
