import json

from hypothesis import given
from hypothesis import strategies as st

from trainworthy.engine.protocol import MARK, decode, encode, strict_json

TEXT = st.text(st.characters(exclude_categories=()))  # lone surrogates too
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.binary() | TEXT,
    lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(TEXT | st.integers(), inner),
    max_leaves=8,
)


@given(VALUES)
def test_any_value_crosses_as_one_line_of_strict_json(value):
    plain = strict_json(value)
    json.dumps(plain, allow_nan=False, ensure_ascii=False).encode()
    (line,) = filter(None, encode("outcome", data=plain).split(b"\n"))
    assert decode(line) == {"kind": "outcome", "data": plain}


@given(st.binary() | st.sampled_from([b"1", b"{}", b'["kind"]', b"[" * 100_000]))
def test_what_is_no_message_is_passed_over(noise):
    assert decode(noise) is None
    assert decode(MARK + noise) is None


@given(st.integers(1, 40))
def test_a_message_that_is_cut_short_is_passed_over(lost):
    assert decode(encode("progress", doing="reading the rows").strip()[:-lost]) is None
