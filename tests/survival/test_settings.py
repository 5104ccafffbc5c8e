"""Whatever is given as settings, the outcome is valid settings or one clear error."""

from contextlib import suppress

from hypothesis import given, settings
from hypothesis import strategies as st

from bayesfed.aggregation.admission import read_roster
from bayesfed.errors import UserError
from bayesfed.server.folder import RunFolder
from bayesfed.settings import gather, parse
from bayesfed.settings.reading import built_in_keys, read_config

KEYS = built_in_keys()
_WORDS = st.sampled_from(
    ["auto", "", "nan", "1e999", "-1", "0.5", "3", "true", "\0", "\udc80", "~x"]
)
_SCALARS = _WORDS | st.text(max_size=12) | st.integers() | st.floats() | st.booleans()
_VALUES = _SCALARS | st.none() | st.lists(_SCALARS, max_size=2) | st.just(10**5000)
_NAMES = st.sampled_from(sorted(KEYS))


@settings(max_examples=200)
@given(st.dictionaries(_NAMES | st.text(max_size=8), _VALUES, min_size=1, max_size=2))
def test_any_keys_are_refused_by_name_or_survive_a_config_file(tmp_path_factory, keys):
    try:
        parsed = parse(keys)
    except UserError as error:
        assert any(key in str(error) or repr(key) in str(error) for key in keys)
        return
    folder = RunFolder(tmp_path_factory.getbasetemp() / "settings")
    folder.write_config(parsed)
    read = parse(read_config(folder.path / "config.toml")).keyed()
    paths = {key for key, value in read.items() if str(value).startswith("/")}
    assert all(read[key] == value for key, value in parsed.keyed().items() if key not in paths)


@settings(max_examples=150)
@given(st.lists(st.builds("{}={}".format, _NAMES, _SCALARS), min_size=1, max_size=2))
def test_any_command_line_is_read_or_refused(arguments):
    with suppress(UserError):
        parsed = parse(gather(arguments))
        assert parse(parsed.keyed()) == parsed


_LINES = st.builds("{} = {}".format, _NAMES, st.sampled_from(["1979-05-27", "[[1]]", "{a=1}", "3"]))


@settings(max_examples=200)
@given(st.binary(max_size=20) | (_LINES | st.just("a=" + "[" * 5000)).map(str.encode))
def test_any_config_file_is_read_or_refused(tmp_path_factory, content):
    path = tmp_path_factory.getbasetemp() / "any.toml"
    path.write_bytes(content)
    with suppress(UserError):
        assert parse(read_config(path)).keyed().keys() == KEYS.keys()


@given(st.text("ab=, 01-٣²\n", max_size=12))
def test_any_roster_has_positive_limits_or_is_refused(text):
    with suppress(UserError):
        assert all(limit is None or limit > 0 for limit in read_roster(text).values())
