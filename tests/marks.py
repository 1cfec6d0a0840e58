"""Shares a test's cases between CI and the slow matrix."""

import pytest


def slow_matrix(*cases):
    """These cases run only with `-m matrix`. A tuple holds a case's arguments."""
    spread = (case if isinstance(case, tuple) else (case,) for case in cases)
    return [pytest.param(*arguments, marks=pytest.mark.matrix) for arguments in spread]


def in_ci(quick, every):
    """The `quick` cases, and the rest of `every` for the matrix."""
    return [*quick, *slow_matrix(*(case for case in every if case not in quick))]
