import gzip
import json
import random

import pytest

from vllm_kv_offload_plugin.cli import main

pytestmark = pytest.mark.slow

WINDOW = {"kind": "SLIDING_WINDOW", "block_tokens": 16, "span_tokens": 1023, "block_bytes": 1 << 20}
FULL = WINDOW | {"kind": "FULL", "span_tokens": 0}
MAMBA = FULL | {"kind": "MAMBA", "block_bytes": 8 << 20}


def line(timestamp, ids, **more):
    row = {"timestamp": timestamp, "input_length": 512 * len(ids), "hash_ids": ids}
    return json.dumps(row | more)


def chat_lines():
    rng, chats, lines = random.Random(0), [], []
    for number in range(300):
        if not chats or rng.random() < 0.4:
            chats.append([0])
        chat = rng.choice(chats[-12:])
        chat += range(10 * number + 1, 10 * number + rng.randint(2, 6))
        lines.append(line(1000 * number, chat))
    return lines


LINES = chat_lines()
TEXT = "\n".join(LINES) + "\n"


@pytest.fixture
def plan(tmp_path, capsys):
    """Returns the rows, or the error."""

    def plan(content, *arguments):
        path = tmp_path / "trace"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        status = main(["plan", str(path), "--json", *map(str, arguments)])
        printed = capsys.readouterr()
        return printed.err if status else json.loads(printed.out)

    return plan


def test_hits_that_can_be_counted_by_hand(plan):
    text = "\n".join(line(n, ids) for n, ids in enumerate([[1, 2], [3, 4], [1, 2], [3, 4]]))
    rows = plan(text, "--blocks", "2,3,4", "--policy", "lru")
    assert [row["blocks"] for row in rows] == [2, 3, 4]
    assert [row["hit_ratio"] * 8 for row in rows] == [0, 2, 4]
    assert rows[2]["optimum_hit_ratio"] == 0.5


@pytest.mark.parametrize("ids", [[1, 2], [1]], ids=["listed", "left out"])
def test_a_partial_block_counts_but_never_hits(plan, ids):
    text = "\n".join(line(n, ids, input_length=600) for n in range(2))
    assert plan(text, "--blocks", 9)[0]["hit_ratio"] == pytest.approx(512 / 1200)


def test_default_sizes_stay_below_the_optimum(plan):
    rows = plan(TEXT)
    assert len(rows) == 6
    for row in rows:
        assert 0 < max(row["hit_ratio"], row["lru_hit_ratio"]) <= row["optimum_hit_ratio"]


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(gzip.compress(TEXT.encode()), id="gzip"),
        pytest.param(TEXT.encode("utf-8-sig"), id="byte-order mark"),
        pytest.param(TEXT.encode("utf-16"), id="UTF-16"),
        pytest.param(TEXT.replace("\n", "\r\n\r\n"), id="CRLF and blank lines"),
        pytest.param("\n".join(reversed(LINES)), id="out of order"),
        pytest.param(TEXT.replace("]", ".0]"), id="ids with a point"),
        pytest.param(TEXT.replace("{", '{"user": "é", '), id="extra fields"),
    ],
)
def test_a_trace_as_people_save_it(plan, content):
    assert plan(content, "--blocks", 80) == plan(TEXT, "--blocks", 80)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("{", "not JSON"),
        ("[", "no array around them"),
        ("7", "one JSON object"),
        ('{"timestamp": 1', "at column 17"),
        (line(1, [1], kv_groups=[FULL | {"kind": "CHUNKED_LOCAL"}]), "over no tokens"),
        ('{"timestamp": 1}', "input_length is missing"),
        (line(-1, [1]), "timestamp must be a number"),
        (line(1, [None]), "hash_ids must be a list"),
        (line(1, [1, 2, 3], input_length=48), "--block-tokens"),
        (line(1, [1], kv_groups=[{"kind": "FULL"}]), "kv_groups"),
        (line(1, [1], kv_groups=7), "kv_groups"),
        (line(1, [1], kv_groups=[FULL | {"block_bytes": 10**400}]), "more than 1 TiB"),
        (line(1e300, [1]), "timestamp must be a number from 0 to 1e+19"),
        (line(1, [1], input_length=1e300), "input_length must be a number"),
        (line(1, [1], block_tokens=0.5), "block_tokens must be a number from 1"),
        pytest.param(line(1, [1] * (2**20 + 1), input_length=1), "limit is 1,048,576", id="ids"),
    ],
)
def test_a_bad_row_is_named_by_its_line(plan, row, message):
    error = plan(f"{LINES[0]}\n\n{row}\n")
    assert "line 3" in error
    assert message in error


def test_trace_that_is_still_being_recorded(tmp_path, capsys):
    whole = f"{line(0, [7, 8, 9])}\n{line(5000, [7, 8])}\n"
    last, trace = line(6000, [7], kv_groups=[FULL]), tmp_path / "trace"
    for length in (1, 6, 18, len(last) - 2, len(last) - 1):
        trace.write_text(whole + last[:length])
        assert main(["plan", str(trace), "--blocks", "4", "--json"]) == 0
        printed = capsys.readouterr()
        assert json.loads(printed.out)[0]["hit_ratio"] == 0.4
        assert "The last line, 3, is cut off" in printed.err
    trace.write_text(whole + last.replace(":", "="))
    assert main(["plan", str(trace)]) == 1


@pytest.mark.parametrize("option", ["--blocks", "--block-tokens", "--queue", "--ram"])
def test_absurd_argument(plan, capsys, option):
    with pytest.raises(SystemExit, match="2"):
        plan(TEXT, option, "9" * 400)
    assert f"argument {option}: '999" in capsys.readouterr().err


def test_other_bad_input(plan, tmp_path):
    assert "nothing to cache" in plan("")
    assert "damaged" in plan(gzip.compress(TEXT.encode())[:-20])
    assert "need --model" in plan(TEXT, "--ram", "1GiB")
    assert "hazard" in plan(TEXT, "--policy", "hazzard")
    assert "--token-bytes" in plan(TEXT, "--model", tmp_path)


@pytest.mark.parametrize(("unit", "factor"), [("s", 1e-3), ("us", 1e3), ("ns", 1e6)])
def test_timestamps_in_another_unit(tmp_path, capsys, unit, factor):
    def printed(lines, *arguments):
        (tmp_path / "trace").write_text("\n".join(lines))
        assert main(["plan", str(tmp_path / "trace"), "--blocks", "80", *arguments]) == 0
        return capsys.readouterr()

    def timed(factor):
        rows = map(json.loads, LINES)
        return [json.dumps(row | {"timestamp": row["timestamp"] * 12 * factor}) for row in rows]

    right = printed(timed(1))
    assert "300 requests in 0:59:48, or 0.0836 a second" in right.out and not right.err
    assert printed(timed(factor), "--time-unit", unit) == right
    assert "--time-unit" in printed(timed(factor)).err


def test_recorded_sizes_stand_in_for_the_model(plan):
    group = {"kind": "FULL", "block_tokens": 16, "span_tokens": 0, "block_bytes": 2 << 20}
    first = json.dumps(json.loads(LINES[0]) | {"kv_groups": [group]})
    rows = plan("\n".join([first, *LINES[1:]]), "--ram", "5GiB")
    assert rows == [plan(TEXT, "--blocks", 80)[0] | {"bytes": 5 << 30}]


def test_bytes_give_the_same_as_blocks(plan):
    (row,) = plan(TEXT, "--token-bytes", "128KiB", "--ram", "5GiB")
    assert row == plan(TEXT, "--blocks", 80)[0] | {"bytes": 5 << 30}


@pytest.mark.parametrize("groups", [[FULL], [FULL, WINDOW], [FULL, MAMBA]])
def test_a_disk_adds_hits(plan, groups):
    first = json.dumps(json.loads(LINES[0]) | {"kv_groups": groups})
    (row,) = plan("\n".join([first, *LINES[1:]]), "--ram", "1GiB", "--disk", "200GiB")
    assert 0 < row["hit_ratio"] < row["hit_ratio_with_disk"] < 1


def test_table_and_plot(tmp_path, capsys):
    (tmp_path / "trace").write_text(TEXT)
    picture = tmp_path / "plan.png"
    assert main(["plan", str(tmp_path / "trace"), "--blocks", "40,80", "--plot", str(picture)]) == 0
    assert "Hits, hazard" in capsys.readouterr().out
    assert picture.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("options", "hits"),
    [
        ([], 0),
        (["--device-blocks", "0", "--queue", "0"], 0),
        (["--device-blocks", "40", "--no-spill"], 0),
        (["--device-blocks", "40"], 0.6),
        (["--queue", "200"], 0.45),
    ],
)
def test_device_and_queue_count(tmp_path, capsys, options, hits):
    """Five rounds over 60 blocks, of which RAM holds 40."""
    rows = (
        {"timestamp": n, "input_length": 1024, "hash_ids": [2 * (n % 30), 2 * (n % 30) + 1]}
        for n in range(150)
    )
    trace = tmp_path / "cycle.jsonl"
    trace.write_text("".join(json.dumps(row) + "\n" for row in rows))
    main(["plan", str(trace), "--blocks", "40", "--policy", "lru", "--json", *options])
    (row,) = json.loads(capsys.readouterr().out)
    assert row["hit_ratio"] >= hits and bool(row["hit_ratio"]) == bool(hits)


@pytest.fixture
def advice(tmp_path, capsys):
    def advice(*arguments):
        (tmp_path / "trace").write_text(TEXT)
        assert main(["plan", str(tmp_path / "trace"), "--token-bytes", "2KiB", *arguments]) == 0
        return capsys.readouterr().out.rpartition("\n\n")[2]

    return advice


def test_it_recommends_the_least_ram_that_gets_the_hits_and_gives_its_config(advice):
    said = advice("--ram", "8MiB,1GiB,2GiB", "--disk", "1GiB")
    assert said.startswith("Use 1 GiB of RAM:")
    assert "secondary_tiers" not in said
    assert main(["check", said.split("'")[1]]) == 0


def test_it_recommends_a_disk_that_adds_hits_and_warns_of_its_wear(advice):
    said = advice("--ram", "16MiB", "--disk", "1GiB")
    assert "16 MiB of RAM and 1 GiB of disk" in said and "max_write_bytes_per_day" in said


def test_it_says_when_the_device_is_enough(advice):
    assert advice("--ram", "1GiB", "--device-blocks", "5000").startswith("You don't need")


def test_hours_saved_can_be_counted_by_hand(tmp_path, capsys):
    (tmp_path / "trace").write_text("\n".join(line(hour * 3.6e6, [1, 2]) for hour in range(25)))
    assert main(["plan", str(tmp_path / "trace"), "--blocks", "9", "--prefill-rate", "1"]) == 0
    assert f"saves {24 * 1024 / 3600:.1f} hours" in capsys.readouterr().out


def test_a_slow_disk_adds_fewer_hits(plan):
    sizes = ("--token-bytes", "64KiB", "--ram", "1GiB", "--disk", "1TiB")
    instant, fast, slow = (
        plan(TEXT, *sizes, *rate)[0]["hit_ratio_with_disk"]
        for rate in ((), ("--disk-rate", "3GB"), ("--disk-rate", "10MB"))
    )
    assert fast == pytest.approx(instant, abs=0.02) and slow < fast - 0.05


def test_agents_that_fit_can_be_counted_by_hand(plan):
    turns = [line(n, [*range(n % 3 * 100, n % 3 * 100 + 10)]) for n in range(30)]
    assert plan("\n".join(turns), "--blocks", 25, "--device-blocks", 20)[0]["conversations"] == 4
    assert "conversations" not in plan("\n".join(turns[:3]), "--blocks", 25)[0]
