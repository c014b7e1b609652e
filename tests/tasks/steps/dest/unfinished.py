"""A DEST that a stopped job has left."""

import pytest

from hloflow.tasks.steps.dest import workspace
from hloflow.tasks.steps.stream import stream_shard
from tests.pipeline import plan_for


def half_done(source, dest, count, **options):
    plan = plan_for(source, shard_size=1, **options)
    with pytest.raises(KeyboardInterrupt), workspace.claim(str(dest), plan) as held:
        for shard in plan.shards[:count]:
            stream_shard(shard, plan.job.options, held)
        raise KeyboardInterrupt
    return plan, held
