"""Points in CSV, for the command."""

import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dolfinx_nn._cli import csv_files
from dolfinx_nn._cli.points import read_points


@pytest.mark.parametrize(
    "text",
    [
        "0.5,0.25\n1,0.125\n",
        "x,y\n0.5,0.25\n1,0.125",
        "\ufeffY,X\r\n0.25,0.5\r\n\r\n0.125,1\r\n,\r\n",
        "Sensors, March 2026\n\nid;X [m];y (m);note\nA;0,5;0,25;ok\nB;1;0,125;\n",
        "Sensors\n0,5;0,25\n1;0,125\n",
        'x,y\n"0,5","0,25"\n"1","0,125"\n',
        "sep=;\nx;y;\n0.5;0.25;\n1;0.125;\n",
        "x\ty\n5e-1\t0.25\n1\t0.125\n",
        "# x y\n 0.5   0.25\n 1.0   0.125\n",
        "0.5, 0.25\n1, 0.125\n",
        "0,5 0,25\n1 0,125\n",
        '"T","Points:0","Points:1"\n9,0.5,0.25\n9,1,0.125\n',
        "name,x,y\nfar left,0.5,0.25\nfar right,1,0.125\n",
    ],
)
def test_csv_as_people_save_it(text, tmp_path):
    (tmp_path / "x.csv").write_bytes(text.encode())
    assert read_points(tmp_path / "x.csv", 2).tolist() == [[0.5, 0.25], [1, 0.125]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no points"),
        ("lon,lat\n1,2\n", "line 1 .* no header with x, y"),
        ("x,y\n0,5,0,25\n", "line 2 has 4 columns"),
        ("x,y\n1,2\n3\n", "line 3 has 1 columns"),
        ("x,y\n1,2\n3,\n", "line 3: '' is not a finite number"),
        ("x;y\n1.234,5;2\n", "line 2: '1.234,5'"),
        ("x;y\n1.234;2\n", "decimals or thousands"),
        ('x,y\n"1,234",2\n', "decimals or thousands"),
        ("#DIV/0!,2\n1,2\n", "line 1: '#DIV/0!'"),
        ("id,x,y\n1,1,2\nTotal,1,2\n", "line 3 looks like a summary"),
        ("x,y,X\n1,2,3\n", "twice"),
        ("x [mm],y (m)\n1,2\n", r"different units, \['m', 'mm'\]"),
        ("1,2,3,4\n", "no header above it"),
        ("x,y\n1,2\n".encode("utf-16").decode("latin-1"), "UTF-8"),
    ],
)
def test_ambiguous_csv_is_refused(text, cause, tmp_path):
    (tmp_path / "x.csv").write_bytes(text.encode("latin-1"))
    with pytest.raises(ValueError, match=cause):
        read_points(tmp_path / "x.csv", 2)


@settings(max_examples=int(os.environ.get("DOLFINX_NN_CASES", 200)))
@given(
    st.text('xyzX012.,;-e \t\r\n"#\0é', max_size=40),
    st.integers(1, 3),
    st.sampled_from(["csv", "npy"]),
)
def test_any_text_gives_finite_points_or_a_message(tmp_path_factory, text, gdim, suffix):
    path = tmp_path_factory.getbasetemp() / f"fuzzed.{suffix}"
    path.write_bytes(text.encode())
    try:
        x = read_points(path, gdim)
    except ValueError as error:
        assert path.name in str(error)
    else:
        assert x.shape[1] in (gdim, 3) and np.isfinite(x).all()


NUMBERS = ["1", "-2.5", " 3e-2", "0,5", "1.234", "1,234", '"0,25"', '"7"', "+.5", "5.", "1e999"]
OTHERS = [
    "",
    " ",
    "a",
    '5"',
    '"a,b"',
    ' "a;b"',
    '"a\nb"',
    'a"b',
    "Total",
    "−1",
    "1_0",
    "nan",
    "1d2",
]


@settings(max_examples=int(os.environ.get("DOLFINX_NN_CASES", 300)))
@given(
    st.sampled_from([[], ["x", "y"], ["id", "y", "x"], ["x", "y", "note"]]),
    st.sampled_from([",", ";", "\t", " ", "  ", ", "]),
    st.lists(st.lists(st.sampled_from(4 * NUMBERS + OTHERS), min_size=2, max_size=4), max_size=4),
)
def test_both_readers_agree(tmp_path_factory, header, delimiter, rows):
    path = tmp_path_factory.getbasetemp() / "fuzzed.csv"
    path.write_text("\n".join(map(delimiter.join, [header, *rows])), "utf-8")

    def outcome():
        try:
            return read_points(path, 2).tolist()
        except ValueError:
            return None

    quick = outcome()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(csv_files, "_read_regular", lambda *_: None)
        assert quick == outcome()


@pytest.mark.parametrize(
    "text",
    [
        "x,y\n0.5,0.25\n\n1,0.125\n,\n",
        "Title\nid;x;y;\nA;0,5;0,25;\nB;1;0,125;\n",
        '"","x","y"\n"1, left",0.5,0.25\n"2",1,0.125\n',
        "# x y\n 0.5   0.25\n 1.0   0.125\n",
        "0.5, 0.25\n1, 0.125",
    ],
)
def test_usual_tables_need_no_loop_over_rows(text, tmp_path, monkeypatch):
    monkeypatch.delattr(csv_files, "_read_by_rows")
    (tmp_path / "x.csv").write_text(text)
    assert read_points(tmp_path / "x.csv", 2).tolist() == [[0.5, 0.25], [1, 0.125]]


def test_times(tmp_path):
    (path := tmp_path / "x.csv").write_text("Time [s];y [m];x [m];T\n2;0,25;0,5;300\n")
    assert read_points(path, 2, timed=True).tolist() == [[0.5, 0.25, 2]]
    for text in ("x,y,T\n1,2,3\n", "1,2,3\n", "x,y,t,time\n1,2,3,4\n"):
        path.write_text(text)
        with pytest.raises(ValueError, match="needs --time"):
            read_points(path, 2, timed=True)
    np.save(path := tmp_path / "x.npy", [[0.5, 0.25, 0.0]])
    with pytest.raises(ValueError, match="may be z or the time"):
        read_points(path, 2, timed=True)
