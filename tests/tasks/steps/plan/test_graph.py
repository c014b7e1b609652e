from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hloflow.storage.tensors.weights import Weights
from hloflow.tasks.steps.plan.coverage import Coverage, Route, Scope
from hloflow.tasks.steps.plan.estimate import estimate, simulate
from hloflow.tasks.steps.plan.graph import VERDICT, Task, task_graph
from hloflow.tasks.steps.plan.spans import Span, divide
from tests.pipeline import plan_for


def span(index, leg, has_outputs=False, makers=()):
    own, makers = range(index, index + 1), frozenset(makers)
    return Span(str(index), own, own, 1, (), leg, has_outputs, makers, makers)


@st.composite
def spans(draw):
    found, count = [], draw(st.integers(1, 9))
    for index in range(count):
        leg = index if not index or draw(st.booleans()) else found[-1].leg
        makers = draw(st.sets(st.integers(0, index - 1))) if index else ()
        found.append(span(index, leg, index == count - 1 or draw(st.booleans()), makers))
    return found


def graph_of(*routes, **scope):
    own = tuple(Route({}, {}, tuple(spans)) for spans in routes)
    return task_graph(Coverage(Scope(**scope), own, frozenset(), None))


@given(st.lists(spans(), min_size=1, max_size=2), st.booleans())
def test_every_span_is_checked_after_what_it_needs_and_the_verdict_takes_all(routes, in_order):
    graph, done = graph_of(*routes, in_order=in_order), set()
    for task, needs in graph.items():
        assert done.issuperset(needs) and len(set(needs)) == len(needs)
        assert not task.on_source or all(need.on_source for need in needs)
        done.add(task)
    assert {*graph[VERDICT], VERDICT} == done
    for number, own in enumerate(routes):
        for index, each in enumerate(own):
            stages, chain = (graph[Task(kind, number, index)] for kind in ("stages", "chain"))
            assert Task("reference", number, each.leg) in {*stages} & {*chain}
            assert {Task("stages", number, n) for n in each.inner_makers} <= {*stages}
            assert not index or Task("chain", number, index - 1) in chain


def test_a_long_model_speeds_up_until_its_slowest_chain_is_all_that_is_left():
    graph = graph_of([span(n, n, n == 99, [0] * bool(n)) for n in range(100)])
    costs = {"reference": 20, "stages": 65, "chain": 15}

    def seconds(workers):
        return simulate(graph, workers, lambda task: costs.get(task.kind, 0))

    assert seconds(1) == pytest.approx(100 * 100, rel=0.01)
    assert seconds(2) == pytest.approx(50 * 100, rel=0.02)
    assert 20 * 100 < seconds(64) <= seconds(8) < 22 * 100


@pytest.fixture(scope="module")
def plan(llama):
    return plan_for(llama, seq_len=16)


@given(most=st.integers(1, 60_000))
def test_spans_hold_every_stage_and_every_weight_once(plan, most):
    functions = plan.programs.functions
    found = divide(functions, Weights(plan.weights), plan.reference, most)
    assert [n for each in found for n in each.stages] == list(range(5))
    assert [n for each in found for n in each.steps["decode"]] == list(range(5))
    assert sorted(name for each in found for name in each.weights) == sorted(plan.weights)
    assert all(each.nbytes <= most or len(each.stages) == 1 for each in found)
    assert all(
        each.inner_makers <= {0} and each.has_outputs == (each is found[-1]) for each in found
    )


def test_reference_does_not_stop_where_more_than_a_hidden_state_crosses(plan):
    forward = plan.programs.functions["forward"]
    stages = list(forward.stages)
    bias = stages[1].outputs[0].replace(name="%bias")
    taken = stages[3].arguments[0].replace(kind="value", name="%bias")
    stages[1] = stages[1].replace(outputs=(*stages[1].outputs, bias))
    stages[3] = stages[3].replace(arguments=(*stages[3].arguments, taken))
    functions = {"forward": forward.replace(stages=tuple(stages))}
    found = divide(functions, Weights(plan.weights), plan.reference, 1)
    assert [each.leg for each in found] == [0, 1, 1, 1, 4] and found[3].inner_makers == {0, 1}


def test_a_tiny_model_is_worth_one_worker_and_a_heavy_one_several(plan):
    assert estimate(plan, 2).workers_worth_having == 1
    heavy = {name: replace(t, shape=(100_000, *t.shape)) for name, t in plan.weights.items()}
    found = estimate(replace(plan, weights=heavy), 2)
    assert found.workers_worth_having > 1 and found.by_workers[8] < found.seconds / 1.5
