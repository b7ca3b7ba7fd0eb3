"""Reports fit a screen, however large the model."""

from fastfx.tables import WIDTH, Reason, change_table, count_row, grouped_reasons


def test_the_operators_that_changed_least_are_summed():
    lines = change_table({f"Op{n}": (100, 100 - n) for n in range(60)}, [count_row("all", 1, 1)])
    assert len(lines) == 14
    assert lines[2].split() == ["Op59", "100", "41", "-59"]
    assert lines[-3].split() == ["51", "other", "operators", "5,100", "3,825", "-1,275"]


def test_reasons_that_differ_in_numbers_and_names_are_one_group():
    reasons = [Reason("Shape", f"s{n}", f"nothing is known past 'node{n}'") for n in range(500)]
    reasons += [
        Reason(operator, "table", f"it adds {size:,} bytes", f"--size-limit {size}")
        for operator, size in (("Tile", 900), ("Expand", 12_000), ("Tile", 2_000))
    ]
    assert grouped_reasons("left:", reasons) == [
        "",
        "left:",
        "  Expand, Tile (table and 2 more): it adds 12,000 bytes; try --size-limit 12000",
        "  Shape (s0 and 499 more): nothing is known past 'node0'",
    ]


def test_many_reasons_and_long_names_are_cut_short():
    reasons = [Reason("Op", "layer/" * 99 + "\x1b[2J", "why " * n) for n in range(1, 30)]
    lines = grouped_reasons("left:", reasons)
    assert len(lines) < 12
    assert all(len(line) <= WIDTH and line.isprintable() for line in lines)
    assert "25 more" in lines[-1]
