from tests.support.ranks import run_ranks
from thinwire.comm.groups import resolve_group
from thinwire.comm.site import Site
from thinwire.exchange import Activity, Header, Standing
from thinwire.sync import Outcome
from thinwire.sync.conduct import conduct_in
from thinwire.sync.shards import exchange_on_all_shards


def test_shards_share_a_mean_that_nobody_counted_in():
    """Its outcome has the members' reports all the same, which are bytes."""
    standings = [[Standing.ABSENT, Standing.NON_FINITE], [Standing.NON_FINITE, Standing.ABSENT]]

    def shard(rank, group):
        headers = [Header(Activity.STEP, standing=standing) for standing in standings[rank]]
        own = Outcome(standings=list(map(int, standings[rank])), conduct=conduct_in(headers))
        return exchange_on_all_shards(lambda _: own, None, Site([resolve_group(group)]))

    assert run_ranks(2, shard) == [{"standings": [Standing.NON_FINITE] * 2}] * 2
