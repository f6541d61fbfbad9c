"""The forms of file, and of number, that people save."""

import gzip
import tracemalloc
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedjax_value as fv
from fedjax_value.data import reading
from fedjax_value.data.tables import Reading, table
from fedjax_value.data.tables.formats import read_table
from fedjax_value.data.tables.load import load_rows, read_sizes

FRAME = pd.DataFrame(
    {
        "id": [f"{i:03}" for i in range(20)],
        "client": ["Zürich", "Bern"] * 10,
        "size": [i / 4 if i != 3 else None for i in range(20)],
        "smoker": [i % 3 == 0 for i in range(20)],
        "label": ["no", "no", "yes", "yes"] * 5,
    }
)
CLEAN = FRAME.to_csv(index=False)


def workbook(path, **sheets):
    with pd.ExcelWriter(path) as book:
        for name, frame in sheets.items():
            frame.to_excel(book, sheet_name=name, index=False, startrow=2, startcol=1)


WRITERS = {
    "t.csv.gz": (lambda path: path.write_bytes(gzip.compress(CLEAN.encode())), 2),
    "t.xlsx": (lambda path: workbook(path, notes=pd.DataFrame({"a": ["b"]}), data=FRAME), 4),
    "t.parquet": (lambda path: FRAME.set_index("id").to_parquet(path), 1),
    "T.TXT": (lambda path: FRAME.to_csv(path, sep="\t", decimal=",", na_rep="N/A"), 2),
}


def text(tmp_path, content, **options):
    (path := tmp_path / "t.csv").write_text(content, encoding="utf-8", newline="")
    return read_table(path, ["label"], Reading(**options))


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_data_with_its_own_lines(name, tmp_path):
    write, first_line = WRITERS[name]
    write(tmp_path / name)
    (tmp_path / "clean.csv").write_text(CLEAN, encoding="utf-8")
    data, clean = fv.load_dataset(tmp_path / name), fv.load_dataset(tmp_path / "clean.csv")
    assert data.digest == clean.digest and data.origins["id"][:2].tolist() == ["000", "001"]
    assert data.origins["line"].tolist() == [int(i) + first_line for i in data.origins["id"]]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_an_encoding_is_asked_for_and_never_guessed(encoding, tmp_path):
    (path := tmp_path / "t.csv").write_text(
        CLEAN.replace("ü", "u" if "le" in encoding else "ü"), encoding
    )
    with pytest.raises(fv.InputError, match="pass --encoding"):
        fv.load_dataset(path)
    assert len(set(fv.load_dataset(path, encoding=encoding).owners)) == 2
    with pytest.raises(fv.InputError, match="no known text encoding"):
        fv.load_dataset(path, encoding="latin-99")


def test_of_two_sheets_with_the_columns_neither_is_chosen(tmp_path):
    workbook(path := tmp_path / "t.xlsx", old=FRAME[:10], new=FRAME)
    with pytest.raises(fv.InputError, match=r"several sheets, old, new.*--sheet"):
        fv.load_dataset(path)
    assert len(read_table(path, ["label"], Reading(sheet="New")).lines) == 20


@pytest.mark.parametrize("typed, decimal", [("16,9", None), ("16.9", None), ("16,9", ",")])
def test_a_sheet_s_true_numbers_stay_beside_numbers_typed_as_text(typed, decimal, tmp_path):
    cells = {"mixed": [1.081, typed], "true": [1.081, 2.125], "short": [1.85, 2.0], "label": "a"}
    workbook(path := tmp_path / "t.xlsx", data=pd.DataFrame(cells))
    table = read_table(path, ["label"], Reading(decimal=decimal))
    found = [table.numbers(name).tolist() for name in ("mixed", "true", "short")]
    assert found == [[1.081, 16.9], cells["true"], cells["short"]]


@pytest.mark.parametrize(
    "content, options, expected",
    [
        ("x;bmi;label\n1.200;21,5;a\n950;20,5;b", {}, [1200, 950]),
        ("x;bmi;label\n1.200;21.5;a\n950;20.5;b", {}, [1.2, 950]),
        ('x,bmi,label\n"1,200",21.5,a\n950,20.5,b', {}, [1200, 950]),
        ('x,label\n"1.200,5",a\n"-0,25",b', {}, [1200.5, -0.25]),
        ("x;label\n1.200;a\n950;b", {"decimal": ","}, [1200, 950]),
        ("x;label\n1.200;a\n950;b", {"decimal": "."}, [1.2, 950]),
        ("x;label\n1.200;a\n17.990;b", {}, [1.2, 17.99]),
        ("x;label\n1 200;a\n−1'300.5;b\n-;c\n n/A ;d", {}, [1200, -1300.5, np.nan, np.nan]),
        ("x;label\n(1,200.50);a\n2.25-;b\n１７．５;c", {}, [-1200.5, -2.25, 17.5]),
        ("x;label\n12%;a\n7,5 %;b", {}, [12, 7.5]),
        ("x,label\n-999.0,a\nunknown,b\n2,c", {"missing": ["-999", "Unknown"]}, [np.nan] * 2 + [2]),
    ],
)
def test_numbers_as_people_write_them(content, options, expected, tmp_path):
    np.testing.assert_array_equal(text(tmp_path, content, **options).numbers("x"), expected)


@pytest.mark.parametrize(
    "content, message",
    [
        ("x;label\n1.200;a\n950;b", "line 2: x '1.200' is ambiguous: pass --decimal"),
        ('x,label\n"1,200",a\n950,b', "line 2: x '1,200' is ambiguous"),
        ("x;label\n1.5;a\n2,5;b", "line 3: x '2,5' is not a number"),
        ("x;label\n12%;a\n0.5;b", "line 2: x '12%' is not a number"),
        ("x,label\n1,a\n2,5,b", "line 3: 3 cells, under 2 columns"),
        ('x,label,note\n1,a,"so\n2,b,c\n3,a,"d\n', "line 2: a cell runs on"),
        ("x,label\n", "no rows"),
    ],
)
def test_what_is_ambiguous_is_refused_with_its_line(content, message, tmp_path):
    with pytest.raises(fv.InputError, match=message):
        text(tmp_path, content).numbers("x")


@given(st.integers(-(10**12), 10**12), st.sampled_from([".,", ",.", ", ", ".'"]))
def test_any_grouping_gives_the_number(cents, marks):
    cell = f"{cents / 100:,.2f}".translate(str.maketrans(".,", marks))
    assert table.parse_numbers([cell], marks[0]) == cents / 100
    assert table.decimal_marks([cell]) == {marks[0]}


def test_lines_count_titles_gaps_repeated_headers_and_breaks_in_cells(tmp_path):
    table = text(tmp_path, 'Title\n\nx,note,label\n1,"a\nb",a\n,,\nX,Note,Label\n2,c,b\r\n')
    assert table.lines.tolist() == [4, 8] and table.numbers("x").tolist() == [1, 2]


@pytest.mark.parametrize("place", [0, 1, 30, 150, 200])
def test_a_wide_table_is_read_like_a_narrow_one(place, tmp_path):
    def line(cells, label):
        return ",".join([*cells[:place], label, *cells[place:]])

    header, cells = line([f"x{n}" for n in range(200)], "label"), [*map(str, range(200))]
    lines = [header, line(cells, "07"), "," * 200, header.upper(), line(cells, "b") + ",", ""]
    table = text(tmp_path, "\n".join(lines))
    assert table.lines.tolist() == [2, 5] and table.text("label").tolist() == ["07", "b"]
    assert table.numbers("x199").tolist() == [199, 199]
    with pytest.raises(fv.InputError, match="line 3: 200 cells"):
        text(tmp_path, "\n".join([*lines[:2], line(cells[1:], "a")]))


def test_text_far_down_a_long_column_leaves_the_cells_above_as_they_were(tmp_path):
    rows = ["x,label," + ",".join(map(str, range(100))), *["007,a" + ",0" * 100] * 20_000]
    table = text(tmp_path, "\n".join([*rows, "other,b" + ",0" * 100]))
    assert set(table.text("x")) == {"007", "other"}


@pytest.mark.parametrize("name", ["t.csv", "t.csv.gz", "t.parquet"])
def test_a_table_over_the_limit_is_refused(name, tmp_path, monkeypatch):
    frame, path = pd.DataFrame({"x": [0] * 9000, "label": 1}), tmp_path / name
    frame.to_parquet(path) if "parquet" in name else frame.to_csv(path, index=False)
    monkeypatch.setattr(reading, "MAX_TABLE_BYTES", 10_000)
    with pytest.raises(fv.InputError, match="over the limit"):
        fv.load_dataset(path)


@pytest.mark.parametrize("name", ["t.xlsx", "t.parquet", "t.csv.gz"])
def test_a_cut_file_gets_one_line(name, tmp_path):
    WRITERS[name][0](path := tmp_path / name)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(fv.InputError, match=f"^cannot read {path}: .*$"):
        fv.load_dataset(path)


def cells_of(path, **options):
    """Each row's client, size and label, by its id."""
    rows = load_rows(path, "label", None, Reading(**options))
    found = zip(rows.origins["client"], np.nan_to_num(rows.x[:, 0]), rows.labels, strict=True)
    return dict(zip(rows.origins["id"], found, strict=True))


EXPECTED = {row.id: (row.client, row.size, row.label) for row in FRAME.fillna(0).itertuples()}


def in_parts(folder, frame, name="part-{:05}-c000.snappy.parquet"):
    folder.mkdir(parents=True)
    for number, part in enumerate([frame[:0], frame[:3], frame[3:]]):
        path = folder / name.format(number)
        part.to_csv(path, index=False) if "csv" in name else part.to_parquet(path, index=False)
        (folder / f".{path.name}.crc").write_bytes(b"crc")
    (folder / "_SUCCESS").touch()


@pytest.mark.parametrize(
    "folder, name", [("t.parquet", "{}.parquet"), ("t", "part.{}.parquet"), ("t", "part-{:05}.csv")]
)
def test_a_folder_of_parts_is_one_table(folder, name, tmp_path):
    in_parts(path := tmp_path / folder, FRAME, name)
    assert cells_of(path) == EXPECTED and set(fv.load_dataset(path).owners) == {"Zürich", "Bern"}
    origin = load_rows(path, "label", None, Reading()).origins.iloc[3]
    assert (origin["file"], origin["line"]) == (f"{folder}/{name.format(2)}", 1 + ("csv" in name))


@pytest.mark.parametrize("by", [["client"], ["label", "client"]])
def test_partition_folders_are_columns(by, tmp_path):
    FRAME.to_parquet(tmp_path / "t", partition_cols=by)
    assert cells_of(tmp_path / "t") == EXPECTED


def test_each_member_s_table_may_be_in_parts(tmp_path):
    for (client, own), suffix in zip(FRAME.groupby("client"), ["", ".parquet"], strict=True):
        in_parts(tmp_path / f"{client}{suffix}", own.drop(columns="client"))
    (tmp_path / "_SUCCESS").touch()
    assert cells_of(tmp_path) == EXPECTED
    assert not load_rows(tmp_path, "label", None, Reading()).skipped


def test_parts_that_are_not_one_table_are_refused(tmp_path):
    in_parts(path := tmp_path / "t", FRAME)
    FRAME.drop(columns="size").to_parquet(path / "part-00009.parquet")
    with pytest.raises(fv.InputError, match=r"only one of .* has the column size"):
        cells_of(path)
    (path / "_delta_log").mkdir()
    with pytest.raises(fv.InputError, match="Delta table"):
        cells_of(path)


def test_files_that_name_several_clients_are_not_taken_for_clients(tmp_path):
    FRAME[:10].to_parquet(tmp_path / "january.parquet")
    FRAME[10:].to_parquet(tmp_path / "february.parquet")
    with pytest.raises(fv.InputError, match="pass --client-column client"):
        cells_of(tmp_path)
    assert load_rows(tmp_path, "label", "client", Reading()).clients == ("Bern", "Zürich")


@pytest.mark.parametrize("levels", [[10, 20, 5], [0.5, 1.5, 2.5], ["1", "2", "3"]])
@pytest.mark.parametrize("by_pandas", [True, False])
def test_parquet_s_categories_stay_categories(levels, by_pandas, tmp_path):
    frame = FRAME.assign(ward=pd.Categorical(np.resize(levels, 20)), tags=[[1, 2]] * 20)
    table = pa.Table.from_pandas(frame)
    pq.write_table(table if by_pandas else table.replace_schema_metadata(), tmp_path / "t.parquet")
    notes = fv.load_dataset(tmp_path / "t.parquet").notes
    assert "Category: smoker (2 levels), ward (3 levels)" in notes
    assert "tags holds lists or records, and is left out" in notes
    assert "ward (as asked)" in " ".join(
        fv.load_dataset(tmp_path / "t.parquet", numeric=["ward"]).notes
    )


def edited(path, change=lambda sheet: None, old=b"", new=b""):
    """FRAME as a workbook, after a change to its sheet and one to its XML."""
    FRAME.to_excel(path, index=False)
    book = openpyxl.load_workbook(path)
    change(book.active)
    book.save(path)
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data.replace(old, new))
    return path


@pytest.mark.parametrize("result, known", [(b"", False), (b"0", False), (b"0.25", True)])
def test_a_formula_needs_its_result(result, known, tmp_path):
    def change(sheet):
        sheet["C3"] = "=1/4"

    path = edited(tmp_path / "t.xlsx", change, b"<f>1/4</f>", b"<f>1/4</f><v>%s</v>" % result)
    if known:
        assert cells_of(path) == EXPECTED
    else:
        with pytest.raises(fv.InputError, match=r"line 3: size .* never calculated"):
            cells_of(path)
        assert len(fv.load_dataset(path, ignore=["size"]).x_train)


@pytest.mark.parametrize("error", ["#REF!", "#DIV/0!", "#NAME?", "#N/A", "#SPILL!", "#WERT!"])
@pytest.mark.parametrize("name", ["t.xlsx", "t.csv"])
def test_an_error_value_is_missing(error, name, tmp_path):
    frame = FRAME.assign(size=FRAME["size"].astype(object).fillna(error), job=["a", error] * 10)
    frame.loc[0, "label"], path = error, tmp_path / name
    frame.to_csv(path, index=False) if "csv" in name else frame.to_excel(path, index=False)
    assert cells_of(path) == {key: row for key, row in EXPECTED.items() if key != "000"}
    assert "job (1 levels, and 10 missing)" in " ".join(fv.load_dataset(path).notes)


def test_what_is_hidden_is_read_and_said(tmp_path):
    def hide(sheet):
        sheet.row_dimensions.group(3, 5, hidden=True)
        sheet.column_dimensions.group("C", "D", hidden=True)
        sheet.parent.active = sheet.parent.create_sheet("cover")
        sheet.sheet_state = "hidden"

    path = edited(tmp_path / "t.xlsx", hide)
    assert cells_of(path) == EXPECTED
    notes = " ".join(fv.load_dataset(path).notes)
    assert all(what in notes for what in ("3 hidden rows", "2 hidden columns", "hidden sheet"))


def test_a_merged_cell_holds_for_each_of_its_rows(tmp_path):
    assert cells_of(edited(tmp_path / "t.xlsx", lambda s: s.merge_cells("E2:E3"))) == EXPECTED


def repeated(path):
    table = pa.table({"label": pa.DictionaryArray.from_arrays([0] * 10**5, ["x" * 10**5])})
    pq.write_table(table, path, store_schema=False)


def zeros(path):
    np.savez_compressed(path, x_train=np.broadcast_to(np.uint8(0), (2**18, 33, 32)))


def diagonal(sheet):
    for number in range(30, 5000):
        sheet.cell(number, number, 1)


EXPANDING = {
    "corner.xlsx": lambda path: edited(path, lambda sheet: sheet.cell(2**20, 2**14, 1)),
    "diagonal.xlsx": lambda path: edited(path, diagonal),
    "cells.xlsx": lambda path: edited(path, old=b"</row>", new=b"<c/>" * 10**5 + b"</row>"),
    "line.csv.gz": lambda path: path.write_bytes(gzip.compress(b"x" * 2**20) * 200),
    "rows.csv.gz": lambda path: path.write_bytes(gzip.compress(b"x,label\n1,a\n" * 10**5) * 50),
    "columns.csv.gz": lambda path: path.write_bytes(gzip.compress(b"label" + b"," * 10**6 + b"x")),
    "zeros.npz": zeros,
    "dictionary.parquet": repeated,
    "runs.parquet": lambda path: pq.write_table(pa.table({"label": pa.nulls(10**7, "i1")}), path),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPANDING)
def test_a_small_file_that_expands_is_refused_in_little_memory(name, tmp_path):
    EXPANDING[name](path := tmp_path / name)
    tracemalloc.start()
    try:
        with pytest.raises(fv.InputError, match="line 1048576" if "corner" in name else "expands"):
            fv.load_dataset(path)
        assert tracemalloc.get_traced_memory()[1] < 2**26
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["t.csv.gz", "t.parquet"])
def test_cells_of_text_cost_more_than_as_many_numbers(name, tmp_path, monkeypatch):
    def read(cell):
        frame, path = pd.DataFrame(cell, range(5000), [*"abcdefghijklmnopqrst"]), tmp_path / name
        frame.to_parquet(path) if "parquet" in name else frame.to_csv(path, index=False)
        return read_table(path, ())

    monkeypatch.setattr(reading, "MAX_EXPANSION", 1)
    monkeypatch.setattr(reading.TableLimit, "SMALL", 2_500_000)
    assert len(read(1).lines) == 5000
    with pytest.raises(fv.InputError, match="expands"):
        read("x")


@pytest.mark.parametrize("encoding", [None, "DELTA_BYTE_ARRAY"])
def test_a_repeated_string_counts_for_each_row(encoding, tmp_path, monkeypatch):
    table = pa.table({"label": ["x" * 1000] * 1000})
    options = {"column_encoding": encoding, "use_dictionary": not encoding}
    pq.write_table(table, path := tmp_path / "t.parquet", **options)
    assert len(read_table(path, ["label"]).lines) == 1000
    monkeypatch.setattr(reading, "MAX_TABLE_BYTES", 10**6 - 1)
    with pytest.raises(fv.InputError, match="over the limit"):
        read_table(path, ["label"])


def test_a_row_of_totals_among_sizes_is_dropped_if_it_adds_up_and_else_refused(tmp_path):
    (path := tmp_path / "sizes.csv").write_text("client,samples\na,3\nb,4\nTOTAL:,7\n")
    assert read_sizes(path, Reading())[0] == {"a": 3, "b": 4}
    path.write_text("client,samples\nTotal,9\na,3\nb,4\n")
    with pytest.raises(fv.InputError, match="line 2: client 'Total' looks like a row of totals"):
        read_sizes(path, Reading())
