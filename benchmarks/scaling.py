"""Time one request as its context grows to a million tokens, beside FlashAttention-3 if it is installed."""

from benchmarks import report
from benchmarks.cases import Case, Workload
from benchmarks.contestants import flash_attention_3, kvattn, missing
from benchmarks.timing import microseconds_per_layer


def measure(new_tokens: int, keys: int) -> list[str]:
    work = Workload(Case("", [(new_tokens, keys)]))
    runs = {"kvattn": kvattn(work)} | ({} if missing("fa3") else {"fa3": flash_attention_3(work)})
    error = work.error(runs["kvattn"](0))
    times = microseconds_per_layer(runs, len(work.layers), rounds=5)
    ours = times["kvattn"]
    ratio = f"{times['fa3'] / ours:.2f}" if "fa3" in times else ""
    return [str(new_tokens), f"{keys:,}", f"{ours:.0f}", f"{1e3 * ours / keys:.2f}", ratio, f"{error:.1e}"]


if __name__ == "__main__":
    report.need_gpu()
    header = ["New tokens", "Keys", "kvattn, µs", "ns per key", "Ratio to FA3", "Error"]
    rows = [measure(new_tokens, 1 << power) for new_tokens in (1, 512) for power in (16, 18, 20)]
    print(f"{report.setting()}\n\n{report.markdown(header, rows)}")
