import itertools

from hypothesis import given
from hypothesis import strategies as st

from hloflow.spec.manifest import Memory
from hloflow.tasks.steps.plan.placement import Cost, balance, device_loads, place

SIZES = st.lists(st.integers(0, 1000), min_size=6, max_size=6)
USES = st.lists(st.sets(st.integers(0, 5), max_size=3), min_size=1, max_size=8)


def fullest(stages, cuts):
    runs = (stages[start:stop] for start, stop in itertools.pairwise([0, *cuts, len(stages)]))
    return max(sum(dict(item for s in run for item in s.items()).values()) for run in runs)


@given(SIZES, USES, st.data())
def test_placement_keeps_order_uses_every_group_and_no_other_has_a_lighter_fullest(
    sizes, uses, data
):
    stages = [{weight: sizes[weight] for weight in used} for used in uses]
    groups = data.draw(st.integers(1, len(stages)))
    placed = balance(stages, groups)
    assert list(placed) == sorted(placed) and set(placed) == set(range(groups))
    assert len(placed) == len(stages)
    every = itertools.combinations(range(1, len(stages)), groups - 1)
    ours = [placed.index(group) for group in range(1, groups)]
    assert fullest(stages, ours) == min(fullest(stages, cuts) for cuts in every)


@given(st.integers(1, 90), st.data())
def test_equal_layers_are_spread_evenly(layers, data):
    groups = data.draw(st.integers(1, min(layers, 16)))
    placed = balance([{layer: 100} for layer in range(layers)], groups)
    assert {placed.count(group) for group in range(groups)} <= {
        layers // groups,
        -(-layers // groups),
    }


def test_device_holds_its_weights_and_cache_and_one_stage_of_temporaries():
    layers = [Cost(f"l{n}", "p", {n: 100, "tied": 7}, {f"kv{n}": 10}, 120, 5) for n in range(4)]
    figures = Memory(argument_bytes=122, output_bytes=2, temporary_bytes=30, code_bytes=1)
    layout = place({"main": layers}, devices=4, tensor_parallel=2)
    first, second = device_loads({"main": layers}, layout, 250, {"p": figures})
    assert (first.devices, second.devices, second.stages) == ((0, 1), (2, 3), ("l2", "l3"))
    assert (first.weight_bytes, first.state_bytes, first.temporary_bytes) == (211, 20, 36)
    assert first.headroom_bytes == -17
