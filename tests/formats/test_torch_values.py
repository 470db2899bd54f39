"""What is read equals what `pickle` reads."""

import collections
import datetime
import enum
import io
import pathlib
import pickle
import random
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bench.materialise import materialise
from exporter.formats.torch import archive, memo
from exporter.formats.torch.file import TorchFile
from exporter.formats.torch.values import (
    LazyArray,
    LazyBytes,
    LazyList,
    LazyText,
    Placeholder,
)
from tests.support.dumps import write_pt
from tests.support.tensors import Tensor, bfloat16, write_pickle, write_with_tensors

RUNS = pathlib.Path(__file__).parents[1] / "data" / "runs"
PROTOCOLS = [2, 3, 4, 5]


class Status(enum.Enum):
    DONE = "completed"

    def __reduce_ex__(self, protocol):
        """By value, as in all but a few versions of Python."""
        return Status, (self.value,)


class Log(list):
    pass


class Info(dict):
    pass


class Bounded(list):
    def __reduce__(self):
        return Bounded, (5,), None, iter(self)


class Sandbox:
    def __init__(self, name):
        self.name = name


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("values") / "0.pt"


@pytest.fixture
def read_back(path):
    """Gives a value as the field of a sample, with the file still open."""
    files = []

    def read(value, protocol=2):
        write_pickle(path, pickle.dumps({"samples": [{"value": value}]}, protocol))
        files.append(TorchFile(path))
        (record,) = files[-1].samples()
        return record.fields["value"]

    yield read
    for file in files:
        file.close()


def bulk_list(kind, length, seed):
    rng = random.Random(seed)
    item = {
        "tokens": lambda: int(150_000 * rng.random() ** 4),
        # Every byte of these is an opcode that the scan looks for.
        "lookalikes": lambda: int.from_bytes(rng.choices(b"KMJe(", k=rng.choice([1, 2, 4]))),
        "mask": lambda: rng.randrange(2),
        "floats": rng.random,
        "mixed": lambda: rng.choice([None, True, 0, 0.5, -1, 300]),
        "pieces": lambda: "".join(rng.choices("Xhjre(\0é", k=rng.randrange(5))),
    }[kind]
    return [item() for _ in range(length)]


KINDS = ["tokens", "lookalikes", "mask", "floats", "mixed", "pieces"]
LENGTHS = st.sampled_from([24, 25, 199, 200, 999, 1000, 1001, 2000, 2345])
TEXT = st.text(st.characters(), max_size=8)
ATOM = st.none() | st.booleans() | st.integers() | st.floats() | TEXT | st.binary(max_size=8)
BULK = st.one_of(
    st.builds(bulk_list, st.sampled_from(KINDS), LENGTHS, st.integers(0, 99)),
    st.builds(lambda text, times: text * times, TEXT, st.sampled_from([512, 4097])),
)
VALUE = st.recursive(
    ATOM | BULK,
    lambda inner: st.one_of(
        st.lists(inner, max_size=4),
        st.lists(inner, max_size=5).map(tuple),
        st.dictionaries(TEXT | st.integers() | st.tuples(TEXT, st.integers()), inner, max_size=4),
    ),
    max_leaves=6,
)


def parts_of(value):
    yield value
    if isinstance(value, dict | list | tuple):
        for part in list(value.values() if isinstance(value, dict) else value)[::-97]:
            yield from parts_of(part)


@st.composite
def dumps(draw):
    """Samples that share whole values, and parts of them, with each other and with the header."""
    pool = [
        part for value in draw(st.lists(VALUE, min_size=1, max_size=4)) for part in parts_of(value)
    ]
    shared = st.integers(0, len(pool) - 1).map(pool.__getitem__)
    sample = st.dictionaries(st.sampled_from("abcd"), shared, max_size=4)
    rows = draw(st.lists(sample | sample | shared, max_size=6))
    padding = [{"row": row} for row in range(draw(st.sampled_from([0, 20])))]
    rows[len(rows) // 2 : len(rows) // 2] = padding
    return {"before": draw(shared), "samples": rows, "after": draw(shared)}


def same(ours, theirs):
    """Unlike `==`, `repr` tells 1 from True and 1.0, and takes NaN for NaN."""
    return repr(materialise(ours)) == repr(theirs)


@settings(max_examples=150)
@given(dumps(), st.sampled_from([2, 2, 2, 3, 4, 5]), st.booleans(), st.booleans())
def test_every_way_of_reading_agrees_with_pickle(path, dump, protocol, in_python, cramped):
    write_pickle(path, (pickle._dumps if in_python else pickle.dumps)(dump, protocol))
    with pytest.MonkeyPatch.context() as patch, TorchFile(path) as file:
        if cramped:
            patch.setattr(archive, "CHUNK_BYTES", 64)
            patch.setattr(memo.Memo, "is_full", lambda _: True)
        records = list(file.samples())
        assert same([record.fields for record in records], dump["samples"])
        assert same(file.header, {"before": dump["before"], "after": dump["after"]})
        assert same(file.load(), dump)
        # From the last to the first, so that what a sample shares has to be looked up.
        for record, row in zip(records[::-1], dump["samples"][::-1], strict=True):
            again = file.sample_at(record.offset, file.directory)
            assert same(again.fields, row)
            assert again[1:] == record[1:]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("length", [200, 999, 1000, 1001, 30_000])
def test_per_token_lists_are_lazy_and_counted_exactly(read_back, kind, length):
    items = bulk_list(kind, length, seed=length)
    lazy, after = read_back([items, "after"])
    assert isinstance(lazy, LazyList)
    assert (len(lazy), lazy.load(), after) == (length, items, "after")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("position", [0, 30, 999, 1000, 2500, 3000])
@pytest.mark.parametrize("odd", [{"a": [1]}, 1 << 40, "x" * 129])
def test_an_odd_item_among_tokens_is_neither_lost_nor_miscounted(read_back, kind, position, odd):
    items = bulk_list(kind, 3000, seed=position)
    items.insert(position, odd)
    read, again = read_back([items, odd])
    assert (len(read), materialise(read), again) == (3001, items, odd)


def test_a_tuple_of_numbers_after_a_list_is_no_part_of_it(read_back):
    value = [[], tuple(range(50)), list(range(2000)), tuple(range(50))]
    assert materialise(read_back(value)) == value


def test_a_string_first_seen_among_skipped_tokens_is_found(read_back):
    pieces = [f"piece {number}" for number in range(2500)]
    lazy, *later = read_back([pieces, pieces[0], pieces[1500], pieces[-1]])
    assert isinstance(lazy, LazyList)
    assert later == ["piece 0", "piece 1500", "piece 2499"]


def test_a_long_conversation_shared_with_another_leaf_stays_a_list(read_back):
    messages = [{"role": "user"} for _ in range(500)]
    assert read_back([messages, list(messages)]) == [messages, messages]


@pytest.mark.parametrize("character", ["a", "问", "😀", "\ud800"])
def test_text_is_lazy_from_4097_characters(read_back, character):
    short, long = read_back([character * 4096, "start" + character * 4092])
    assert short == character * 4096
    assert isinstance(long, LazyText)
    assert long.load() == "start" + character * 4092
    assert long.head.startswith("start")
    assert long.load().startswith(long.head)


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize(
    ("saved", "expected"),
    [
        (np.float32(0.5), 0.5),
        (np.int64(-3), -3),
        (np.bool_(True), True),
        (np.str_("env_done"), "env_done"),
        (np.str_(""), ""),
        (np.str_("é" * 5000), "é" * 5000),
        (np.array(7, ">i4"), 7),
        (np.array("ok", "U8"), "ok"),
        (np.array([1, "a"], object), [1, "a"]),
        (Status.DONE, "completed"),
        (Log([1, "a"]), [1, "a"]),
        (Bounded([1, 2]), [1, 2]),
        (Info(a=1), {"a": 1}),
        (collections.OrderedDict(a=1, b=2), {"a": 1, "b": 2}),
        (collections.defaultdict(list, a=[1]), {"a": [1]}),
        (collections.Counter("aab"), {"a": 2, "b": 1}),
        (collections.deque([1, 2], maxlen=3), [1, 2]),
        ({3}, [3]),
        (frozenset({3}), [3]),
        (bytearray(b"\xff"), b"\xff"),
        (b"", b""),
        (-(1 << 70), -(1 << 70)),
        ({"k" * 5000: 1}, {"k" * 5000: 1}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_objects_become_plain_values(read_back, protocol, saved, expected):
    assert same(read_back([saved, saved], protocol), [expected, expected])


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize(
    "saved",
    [
        np.arange(30_000, dtype=np.int32).reshape(100, 3, 100),
        np.asfortranarray(np.arange(6.0).reshape(2, 3)),
        np.arange(4, dtype=">u2"),
        np.array(["a", "bc"]),
        np.zeros((0, 3)),
    ],
)
def test_numpy_arrays_load_on_demand(read_back, protocol, saved):
    lazy = read_back(saved, protocol)
    assert isinstance(lazy, LazyArray)
    assert (lazy.shape, len(lazy)) == (saved.shape, len(saved))
    np.testing.assert_array_equal(lazy.load(), saved, strict=True)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_long_bytes_load_on_demand(read_back, protocol):
    lazy = read_back(bytes(range(256)) * 40, protocol)
    assert isinstance(lazy, LazyBytes)
    assert lazy.load() == bytes(range(256)) * 40


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_unknown_classes_become_placeholders(read_back, protocol):
    saved = [Sandbox("box"), datetime.timedelta(1), ValueError("boom"), np.datetime64("2026")]
    sandbox, delta, error, date = read_back(saved, protocol)
    assert (sandbox.name, sandbox.state) == (f"{__name__}.Sandbox", {"name": "box"})
    assert (delta.name, delta.args) == ("datetime.timedelta", (1, 0, 0))
    assert (error.args, date.name) == (("boom",), "numpy.generic")


def test_an_enum_member_pickled_by_name_gives_its_name(path):
    getattr_ = b"c__builtin__\ngetattr\n"
    status = getattr_ + b"cmiles.types\nSample\nX\6\0\0\0Status\x86R"
    write_pickle(path, b"\x80\2" + getattr_ + status + b"X\7\0\0\0ABORTED\x86R.")
    with TorchFile(path) as file:
        assert file.load() == "ABORTED"


def test_tensors_are_views_of_their_storage(path):
    storage = np.arange(12, dtype=np.int64)
    saved = [
        Tensor(storage, 2, [3], [1]),
        Tensor(storage, 1, [2, 3], [1, 4]),
        Tensor(storage, 5, [2], [0]),
        Tensor(storage, 12, [0], [1]),
        bfloat16([1.5, -0.25]),
        np.array([True, False]),
    ]
    with TorchFile(write_with_tensors(path, saved)) as file:
        assert [tensor.load().tolist() for tensor in file.load()] == [
            [2, 3, 4],
            [[1, 5, 9], [2, 6, 10]],
            [5, 5],
            [],
            [1.5, -0.25],
            [True, False],
        ]


def test_tensors_of_no_dimension_are_numbers(path):
    saved = [np.array(0.5, np.float32), Tensor(np.arange(4), 3, [], []), bfloat16(2.0)]
    with TorchFile(write_with_tensors(path, saved)) as file:
        assert same(file.load(), [0.5, 3, 2.0])


class Opaque:
    def __setstate__(self, state):
        pass


class Reference(pickle.Unpickler):
    """Real unpickling of the sample dumps, with stand-ins for torch and the trainer's classes."""

    def __init__(self, dump):
        with zipfile.ZipFile(dump) as zipped:
            self.entries = {n.partition("/")[2]: zipped.read(n) for n in zipped.namelist()}
        super().__init__(io.BytesIO(self.entries["data.pkl"]))

    def find_class(self, module, name):
        if module == "torch":
            return name
        stand_ins = {"_rebuild_tensor_v2": self.view, "Log": Log, "Info": Info, "Phase": str}
        if module.startswith(("torch", "my_env", "PIL")):
            return stand_ins.get(name, Opaque)
        return super().find_class(module, name)

    def persistent_load(self, storage):
        stored = self.entries[f"data/{storage[2]}"]
        if storage[1] == "BFloat16Storage":
            padded = b"".join(b"\0\0" + stored[at : at + 2] for at in range(0, len(stored), 2))
            return np.frombuffer(padded, "<f4")
        dtypes = {"LongStorage": "<i8", "IntStorage": "<i4", "FloatStorage": "<f4"}
        return np.frombuffer(stored, dtypes[storage[1]])

    @staticmethod
    def view(storage, offset, shape, strides, *_):
        strides = [stride * storage.itemsize for stride in strides]
        return np.lib.stride_tricks.as_strided(storage[offset:], shape, strides)


def comparable(value):
    match value:
        case dict():
            return {key: comparable(item) for key, item in value.items()}
        case list() | tuple():
            return [comparable(item) for item in value]
        case np.ndarray() | np.generic():
            return comparable(value.tolist())
        case Placeholder() | Opaque() | datetime.datetime():
            return "an object"
        case set():
            return comparable(sorted(value))
    return repr(value)


@pytest.mark.parametrize(
    "dump", sorted(RUNS.rglob("*.pt")), ids=lambda dump: str(dump.relative_to(RUNS))
)
def test_files_written_by_torch_read_as_pickle_reads_them(dump):
    expected = Reference(dump).load()
    with TorchFile(dump) as file:
        if "samples" in expected:
            read = {"samples": [record.fields for record in file.samples()]} | file.header
        else:
            read = file.load()
        for sample in read.get("samples", []):
            (sample["metadata"] or {}).get("tags", []).sort()  # A set, in the order of the file.
        assert comparable(materialise(read)) == comparable(expected)


@pytest.mark.parametrize(
    "numbers",
    [[-n / 7 for n in range(2345)], [1, 0] * 1000, [1] * 1001, [300] * 40, [1, 300, 0.5] * 500],
)
def test_a_long_list_is_the_same_as_an_array(tmp_path, numbers):
    with TorchFile(write_pt(tmp_path / "0.pt", [{"numbers": numbers}])) as file:
        (sample,) = file.samples()
        assert list(sample.fields["numbers"].as_array()) == numbers
