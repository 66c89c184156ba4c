"""Which lengths a trace stands for. Python that branches on the length leaves a guard, and only one branch."""

import sympy

CHECKED_IN_A_ROW = 260  # from each threshold on: enough to meet every remainder of the usual block sizes


def excluded_lengths(guard: sympy.Basic, length: sympy.Symbol, shortest: int, longest: int) -> list[int]:
    """The lengths from `shortest` to `longest` at which the guard fails, among those near its numbers."""
    numbers = [abs(int(number)) for number in guard.atoms(sympy.Number) if number.is_finite]
    thresholds = {
        shortest,
        *numbers,
        *(a * b for a in numbers for b in numbers),
        *(a // b for a in numbers for b in numbers if b),
    }
    near = {at for threshold in thresholds for at in range(threshold - 2, threshold + CHECKED_IN_A_ROW)}
    return [at for at in sorted(near) if shortest <= at <= longest and not guard.xreplace({length: sympy.Integer(at)})]
