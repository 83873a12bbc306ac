from tb_layerview._samplers import pace


def simulate(seconds_a_draw, cost_a_draw, draws):
    """The chain lengths at which diagnostics ran, and the time that they took."""
    now, spent, lengths = [0.0], [0.0], []
    schedule = pace.Pace(lambda: now[0] + spent[0])
    for length in range(1, draws + 1):
        now[0] += seconds_a_draw
        if schedule.due(length):
            with schedule.working(length):
                spent[0] += cost_a_draw * length
            lengths.append(length)
    return lengths, spent[0]


def test_costly_diagnostics_keep_to_their_share_and_still_go_on():
    lengths, spent = simulate(0.005, 1e-4, 100_000)
    # A pass may overdraw the budget; the next one waits until that is made up.
    assert spent - 1e-4 * lengths[-1] <= pace.ALLOWANCE + pace.SHARE * (0.005 * lengths[-1] + spent)
    assert len(lengths) < 20
    assert lengths[-1] > 10_000


def test_cheap_diagnostics_follow_the_chain_closely_with_few_points():
    lengths, _ = simulate(1.0, 1e-6, 100_000)
    assert lengths[0] == pace.FIRST_DRAWS and lengths[-1] > 90_000 and len(lengths) < 100
