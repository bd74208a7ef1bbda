"""Measurements as Markdown tables of time ÷ floor."""

import statistics

from benchmarks.measure import Record

LEGACY = "sjlt 0.1.7"


def ratio(record: Record, name: str = "sjlt") -> float:
    return record["times"][name] / record["floor"]


def table(records: list[Record]) -> str:
    names = list(dict.fromkeys(name for record in records for name in record["times"]))
    kinds = "layout", "transposed", "tables"
    varying = [key for key in kinds if len({each[key] for each in records}) > 1]
    shape = ["name", "batch", "d", "k", "c", "dtype", *varying]
    rows = [[*shape, "µs", "target", *names]]
    rows.append(["---"] * len(rows[0]))
    for record in records:
        target = record["target"]
        missed = " (missed)" if target and round(ratio(record), 2) > target else ""
        rows.append(
            [f"{record[key]:,}" if type(record[key]) is int else str(record[key]) for key in shape]
            + [f"{record['times']['sjlt'] * 1e6:,.1f}", f"{target:.2f}{missed}" if target else ""]
            + [f"{ratio(record, name):.2f}" if name in record["times"] else "" for name in names]
        )
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def report(suite: str, records: list[Record]) -> str:
    if suite in ("sweep", "wide"):
        ordered = sorted(records, key=ratio, reverse=True)
        over = sum(ratio(record) > record["target"] for record in records)
        return (
            f"Median of {len(records)} shapes: {statistics.median(map(ratio, records)):.2f}. "
            f"Over the target: {over}. The five worst:\n\n{table(ordered[:5])}"
        )
    lines = [table(records)]
    for transposed in (False, True) if suite == "tables" and LEGACY in records[0]["times"] else ():
        timed = [each for each in records if LEGACY in each["times"]]
        gains = [ratio(r, LEGACY) / ratio(r) for r in timed if r["transposed"] == transposed]
        lines.append(
            f"{'Transpose' if transposed else 'Forward'}: {statistics.geometric_mean(gains):.1f} "
            f"times as fast as {LEGACY} (geometric mean), and at least {min(gains):.1f} times."
        )
    return "\n\n".join(lines)
