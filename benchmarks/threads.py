"""Prints the CPU's time ÷ floor for each number of threads and instruction set.

python -m benchmarks.threads 1 4 16
"""

import sys

import torch

from benchmarks import cases, measure, timing
from sjlt import _C, SJLTProjection

SPAN = 0.12


def main() -> None:
    counts = [int(argument) for argument in sys.argv[1:]] or [torch.get_num_threads()]
    sets = _C._instruction_sets()[-2:]
    print("dtype, layout, c", *(f"{count} {name}" for count in counts for name in sets), sep=" | ")
    for case in cases.CPU:
        inputs = timing.rotating_inputs(case, "cpu")
        proj = SJLTProjection(case.d, case.k, case.c, device="cpu", seed=0)
        measure.check(proj, case, inputs[0])
        ratios = []
        for count in counts:
            torch.set_num_threads(count)
            floor = timing.seconds(torch.sum, inputs, SPAN)
            for name in sets:
                _C._use_instruction_set(name)
                ratios.append(timing.seconds(measure.operation(proj, case), inputs, SPAN) / floor)
        label = f"{case.dtype}, {case.layout}, {case.c}"
        print(label, *(f"{ratio:.2f}" for ratio in ratios), sep=" | ", flush=True)


if __name__ == "__main__":
    main()
