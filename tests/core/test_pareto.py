from hypothesis import given
from hypothesis import strategies as st

from aiotune.core.pareto import non_dominated


@given(st.integers(1, 4).flatmap(lambda n: st.lists(st.tuples(*[st.integers(-3, 3)] * n))))
def test_the_front_is_what_a_comparison_of_every_pair_leaves(points):
    def beaten(point):
        return any(
            other != point and all(a <= b for a, b in zip(other, point, strict=True))
            for other in points
        )

    found = non_dominated(points)
    assert sorted(found) == [index for index, point in enumerate(points) if not beaten(point)]
    assert [points[index] for index in found] == sorted(points[index] for index in found)
