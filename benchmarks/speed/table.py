"""The comparison as a Markdown table, to paste into a report."""

from typing import Any

from benchmarks.speed.works import OURS, WORKS

Found = dict[str, Any]


def speed(work: str, found: Found) -> float:
    """Sides that sample write different amounts, so they are compared by the token."""
    return float(found["tokens_a_second"] if WORKS[work].method == "grpo" else 1 / found["seconds"])


def table(works: dict[str, dict[str, Found]]) -> str:
    """A row for each side of each work: Tiller's first, and then the peers from the fastest down."""
    ours = [side for side in OURS if any(side in sides for sides in works.values())]
    ratios = ["Tiller is faster by", "without `cpu_math`"][: len(ours)]
    rows = [["workload", "side", "seconds a step", "tokens a second", "peak GB", "resident GB", *ratios]]
    rows.append(["---"] * len(rows[0]))
    for work, sides in works.items():
        speeds = {side: speed(work, found) for side, found in sides.items() if "failure" not in found}
        for side in sorted(sides, key=lambda side: (side not in OURS, 0 if side in OURS else -speeds.get(side, 0))):
            is_peer = side in speeds and side not in OURS
            faster = [f"{speeds[each] / speeds[side]:.2f}×" if is_peer and each in speeds else "" for each in ours]
            rows.append([f"`{work}`", *_cells(work, side, sides[side]), *faster])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _cells(work: str, side: str, found: Found) -> list[str]:
    if "failure" in found:
        return [side, f"failed, {found['failure']}", "", "", ""]
    package, _, variant = side.partition(" ")
    return [
        OURS.get(side) or f"{package} {found['version']} {variant}".strip(),
        f"{found['seconds']:.3g}",
        f"{found['tokens_a_second']:.1f}" if WORKS[work].method == "grpo" else "",
        f"{found['memory'] / 1e9:.2f}",
        f"{found['resident'] / 1e9:.2f}",
    ]
