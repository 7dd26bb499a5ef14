import numpy as np
import pytest
import torch

from points_kernels.io import read_points

POINTS = torch.tensor([[1.5, -2.25, 3.0], [4.0, 5.5, 6.75]])
NAN = float("nan")


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8", columns=None):
        path = tmp_path / "scan.txt"
        path.write_bytes(text.encode(encoding))
        return read_points(path, columns=columns)

    return read


@pytest.mark.parametrize(
    "text",
    [
        "1.5 -2.25 3\n4 5.5 6.75\n",
        "  1.5   -2.25\t3 \n\n \n4 5.5 6.75",
        "1.5,-2.25,3\r\n4,5.5,6.75\r\n",
        "1.5, -2.25, 3\r \r4, 5.5, 6.75\r",
        "1.5;-2.25;3;\n4;5.5;6.75;\n",
        "1.5|-2.25|3\n4|5.5|6.75\n",
        "1.5\t\t-2.25\t3\n4\t5.5\t\t6.75\n",
        "1,5;-2,25;3\n4;5,5;6,75\n",
        "1,5 -2,25 3\n4 5,5 6,75\n",
        'x,y,z\n"1,5","-2,25",3\n4,"5,5","6,75"\n',
        "+15e-1 \N{MINUS SIGN}2.25 3.\n4 5.5 6.75\n",
        "2\n1.5 -2.25 3\n4 5.5 6.75\n",
        "//X Y Z\n2\n1.5 -2.25 3\n4 5.5 6.75\n",
        "# site 1 2 3\n1.5 -2.25 3 # first\n// pause, 1.5 s\n4 5.5 6.75\n% end\n",
        "# z y x\n3,-2.25,1.5\n6.75,5.5,4\n",
        '"X","Y","Z"\n"1.5","-2.25","3"\n"4","5.5","6.75"\n',
        "Survey 7,,\n,,\nZ,X,Y\nm,m,m\n3,1.5,-2.25\n6.75,4,5.5\n",
        "X (m) Y (m) Z [m]\n1.5 -2.25 3\n4 5.5 6.75\n",
        "Northing,Easting,Elevation\n-2.25,1.5,3\n5.5,4,6.75\n",
        'x,y,z,note\n1.5,-2.25,3,"pole #1"\n4,5.5,6.75,"pole #2"\n',
        "x,y,z\n1.5,-2.25,3,\n4,5.5,6.75,\n",
        "name\tx\ty\tz\nTree 12\t1.5\t-2.25\t3\nash\t4\t5.5\t6.75\n",
        'name,x,y,z\n"oak, old",1.5,-2.25,3\nash,4,5.5,6.75\n',
    ],
)
def test_ways_to_write_the_same_points(read, text):
    scan = read(text)
    torch.testing.assert_close(scan.xyz, POINTS, rtol=0, atol=0)
    assert scan.xyz.is_contiguous()
    assert scan.fields == {}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_encodings(read, encoding):
    scan = read("X\tY\tZ\tHöhe\n1.5\t-2.25\t3\t7\n4\t5.5\t6.75\t8\n", encoding)
    assert torch.equal(scan.xyz, POINTS)
    assert scan.fields["höhe"].tolist() == [7, 8]


@pytest.mark.parametrize(
    ("row", "dtype"),
    [
        ("0.1 -12.345 1234.567", torch.float32),
        ("0.0054215998 52.897942 1.23457e-20", torch.float32),
        ("500000 4000000.5 0", torch.float32),
        ("612345.12 5432109.87 101.3", torch.float64),
        ("100000.01 0.1 0.1", torch.float64),
        ("11.57549312 48.13715401 519.1", torch.float64),
        ("0.123456789012 0.1 1e300", torch.float64),
    ],
)
def test_precision_follows_the_digits(read, row, dtype):
    expected = torch.tensor([[float(cell) for cell in row.split()]], dtype=dtype)
    torch.testing.assert_close(read(row).xyz, expected, rtol=0, atol=0)


@pytest.mark.parametrize("style", ["%.6f", "%g", "%.9g", "%.18e"])
def test_printed_float32_stays_float32(tmp_path, style):
    points = np.random.default_rng(0).normal(0, 30, (2000, 3)).astype(np.float32)
    np.savetxt(tmp_path / "scan.xyz", points, style)
    torch.testing.assert_close(
        read_points(tmp_path / "scan.xyz").xyz, torch.from_numpy(points), rtol=1e-5, atol=1e-6
    )


def test_field_names_and_dtypes(read):
    fields = read(
        ",x,y,z,Gain,Time,Stamp\n0,1,2,3,1,345600.123456,1700000000123456789\n1,4,5,6,0.5,1,2\n"
    ).fields
    assert {name: (values.dtype, values.tolist()) for name, values in fields.items()} == {
        "column_0": (torch.int64, [0, 1]),
        "gain": (torch.float32, [1, 0.5]),
        "time": (torch.float64, [345600.123456, 1]),
        "stamp": (torch.int64, [1700000000123456789, 2]),
    }
    assert read("1 2 3 9\n").fields["column_3"].tolist() == [9]


@pytest.mark.parametrize("gap", ["nan,NaN,nan", ",,", "NA, ,n/a", "#N/A,#N/A,#N/A"])
@pytest.mark.parametrize("position", [0, 1, 2])
def test_missing_points_keep_their_rows(read, gap, position):
    lines, expected = ["1,2,3", "4,5,6"], [[1, 2, 3], [4, 5, 6]]
    lines.insert(position, gap)
    expected.insert(position, [NAN] * 3)
    scan = read("x,y,z\n" + "\n".join(lines) + "\n")
    torch.testing.assert_close(scan.xyz, torch.tensor(expected), equal_nan=True)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("x y z\n\n1 2 3\n# note\n4 5\n7 8 9\n", "line 5 is truncated"),
        ("1 2 3\n4 5 6 7\n", "line 2"),
        ("1,2,3\n4,5,", "truncated"),
        ("1 oops 3\n4 5 6\n", "line 1"),
        ("1 2 3\n4 5 1.#QNAN\n", "line 2"),
        ("1,2,3\n#REF!,5,6\n", "line 2"),
        ("3\n1 2 3\n4 5 6\n", "count line says 3"),
        ("1\n1 2 3\n4 5 6\n", "count line says 1"),
        ("999999999999\n1 2 3\n", "truncated"),
        ("1 2\n3 4\n", "expected x, y and z"),
        ("x,y,z\n", "no points"),
        pytest.param("word\n" * 10_001 + "1 2 3\n", "first 10,000 lines", id="prose"),
        (" \n\n", "no points"),
        ("1,234\t5,678\t9\n", "ambiguous"),
        ('"1,200",5,3\n7,8,9\n', "ambiguous"),
        ("1.234;2,5;3\n", "ambiguous"),
        ("x,y,z\n1,5,2,5,3,5\n", "does not match"),
        ("id,a,b,c\n1,2,3,4\n", "which columns"),
        (",0,1,2\n0,1.5,2.5,3.5\n", "which columns"),
        ("x,y,z,x\n1,2,3,4\n", "more than one column.*columns="),
        ("1 2 3\0\0\0", "not text"),
    ],
)
def test_refusals(read, text, cause):
    with pytest.raises(ValueError, match=rf"scan\.txt: .*{cause}"):
        read(text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("name", ["é", "€", "µs", "à b", "température °c", "ångström"])
def test_short_names_are_not_taken_for_another_encoding(read, encoding, name):
    assert list(read(f"x;y;z;{name}\n1;2;3;4\n", encoding).fields) == [name]


@pytest.mark.parametrize("encoding", ["shift_jis", "cp1251", "gbk"])
def test_a_comment_in_another_code_page(read, encoding):
    assert read("# Точки\n1 2 3\n", encoding).xyz.tolist() == [[1, 2, 3]]


WITH_IDS = "101 1.5 -2.25 3\n102 4 5.5 6.75\n"
ID_XYZ = ["id", "x", "y", "z"]


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("Point ID  East  North  Height\n" + WITH_IDS, ID_XYZ),
        ("# id east north height\n" + WITH_IDS, ID_XYZ),
        ("Punkt Nr. Rechtswert Hochwert Höhe\n" + WITH_IDS, ID_XYZ),
        ("# x y z\n" + WITH_IDS, ID_XYZ),
        ("# model\n#   POINT3D_ID, X, Y, Z, TRACK[] as (IMAGE_ID, POINT2D_IDX)\n" + WITH_IDS, ID_XYZ),
        ("# stamp tx ty tz\n0.5 1.5 -2.25 3\n0.6 4 5.5 6.75\n", ["t", "x", "y", "z"]),
        ("GPS Time  X  Y  Z\n0.5 1.5 -2.25 3\n0.6 4 5.5 6.75\n", ["t", "x", "y", "z"]),
        ("# time east north height above geoid\n0.5 1.5 -2.25 3\n0.6 4 5.5 6.75\n", ["t", "x", "y", "z"]),
        ("GPS time pos_x pos_y pos_z\n0.5 1.5 -2.25 3\n0.6 4 5.5 6.75\n", ["t", "x", "y", "z"]),
        ("# time a b c\n0.5 1.5 -2.25 3\n0.6 4 5.5 6.75\n", ["t", "x", "y", "z"]),
        ("a,b,c,\n0.5,1.5,-2.25,3\n0.6,4,5.5,6.75\n", ["t", "x", "y", "z"]),
        ("#lon,lat,alt,gain\n1.5,-2.25,3,7\n4,5.5,6.75,8\n", ["x", "y", "z", "gain"]),
        ("#a,b,c,d\n0.5,1.5,-2.25,3\n0.6,4,5.5,6.75\n", ["t", "x", "y", "z"]),
        ("# north east height\n-2.25 1.5 3\n5.5 4 6.75\n", ["y", "x", "z"]),
        ('"laser","Points_m_XYZ:0","Points_m_XYZ:1","Points_m_XYZ:2"\n' + WITH_IDS.replace(" ", ","), ID_XYZ),
        ("0,1,2\n1.5,-2.25,3.0\n4.0,5.5,6.75\n", ["x", "y", "z"]),
        ("0 1 2\n1.5 -2.25 3.0\n4.0 5.5 6.75\n", ["x", "y", "z"]),
        ("0\t1\t2\t3\n7\t1.5\t-2.25\t3.0\n8\t4.0\t5.5\t6.75\n", ID_XYZ),
        (",0,1,2\n0,1.5,-2.25,3.0\n1,4.0,5.5,6.75\n", ID_XYZ),
        ("0,1,2,label\n1.5,-2.25,3.0,7\n4.0,5.5,6.75,8\n", ["x", "y", "z", "label"]),
        ("0,1,2,kind\n1.5,-2.25,3.0,oak\n4.0,5.5,6.75,ash\n", ["x", "y", "z", "kind"]),
        ("name,x,y,z\nA1,1.5,-2.25,3\n#2,4,5.5,6.75\n", ID_XYZ),
        ("name,x,y,z\n#1,1.5,-2.25,3\nA2,4,5.5,6.75\n", ID_XYZ),
        ("name x y z\n#1 1.5 -2.25 3\n#2 4 5.5 6.75\n", ID_XYZ),
        ("name;x;y;z\n1;1,5;-2,25;3\n%2;4;5,5;6,75\n", ID_XYZ),
        (WITH_IDS, ID_XYZ),
        ("7;1,5;-2,25;3\n3;4;5,5;6,75\n", ID_XYZ),
        ("P1,1.5,-2.25,3\nP2,4,5.5,6.75\n", ID_XYZ),
        ("x (m),x (ft),y,z\n1.5,4.9,-2.25,3\n4,13.1,5.5,6.75\n", ["x", "_", "y", "z"]),
    ],
)
def test_ambiguous_files_are_refused_until_their_columns_are_named(read, text, columns):
    with pytest.raises(ValueError, match="columns="):
        read(text)
    assert read(text, columns=columns).xyz.tolist() == POINTS.tolist()


def test_a_first_point_that_could_be_a_numbered_header(read):
    with pytest.raises(ValueError, match=r"ambiguous.*to read it as a point.*columns="):
        read("0,1,2\n3,4,5\n")
    expected = [[0, 1, 2], [3, 4, 5]]
    assert read("0,1,2\n3,4,5\n", columns=["x", "y", "z"]).xyz.tolist() == expected
    for text in ("x,y,z\n0,1,2\n3,4,5\n", "0.0,1.0,2.0\n3,4,5\n", "0 1 2\n3 4 5\n"):
        assert read(text).xyz.tolist() == expected


@pytest.mark.parametrize(
    "text",
    [
        "Scan of the old north garden\n1.5 -2.25 3 7\n4 5.5 6.75 8\n",
        "# scanned on monday morning\n1.5 -2.25 3 7\n4 5.5 6.75 8\n",
        "# east north height gain\n1.5 -2.25 3 7\n4 5.5 6.75 8\n",
        "# exported with x y z gain\n1.5 -2.25 3 7\n4 5.5 6.75 8\n",
        "View from the north east\n1.5 -2.25 3\n4 5.5 6.75\n",
        "# Created by X\n1.5 -2.25 3\n4 5.5 6.75\n",
        "# Site A, north wall, 2021\n1.5,-2.25,3\n4,5.5,6.75\n",
        "Project:,Quarry,,\n1.5,-2.25,3,7\n4,5.5,6.75,8\n",
        "Survey,,\n,,\n1.5,-2.25,3\n4,5.5,6.75\n",
        "# x is east, y is north\n1.5 -2.25 3 7\n4 5.5 6.75 8\n",
        "#9,9,9,1e-3\n1.5,-2.25,3,7\n4,5.5,6.75,8\n",
        "# x y z r g b\n1.5 -2.25 3\n4 5.5 6.75\n",
        "x,y,z\n1.5,-2.25,3\n#9,9,9\n4,5.5,6.75\n",
        "name,x,y,z\noak,1.5,-2.25,3\n# elm,9,9,9\nash,4,5.5,6.75\n",
        "name,x,y,z\npole #1,1.5,-2.25,3\npole #2,4,5.5,6.75\n",
        "x y z name\n1.5 -2.25 3 A\n4 5.5 6.75 #2\n",
        'x,y,z,note\n1.5,-2.25,3,"two\nlines"\n4,5.5,6.75,ash\n',
        "x,y,z,0,1,2\n1.5,-2.25,3,7,7,7\n4,5.5,6.75,8,8,8\n",
        "x,y,z,z (ft)\n1.5,-2.25,3,9.8\n4,5.5,6.75,22.1\n",
    ],
)
def test_titles_comments_and_names_cost_no_point(read, text):
    assert read(text).xyz.tolist() == POINTS.tolist()


@pytest.mark.parametrize("first", ["oak,old,tall,1,,3", "oak,old,tall,,,"])
def test_a_first_point_with_gaps_is_no_title(read, first):
    assert len(read(f"a,b,c,x,y,z\n{first}\nash,new,low,4,5,6\n").xyz) == 2


def test_units_stay_where_they_tell_columns_apart(read):
    fields = read("x,y,z,Time (s),Time (ms),Gain (dB)\n1,2,3,4,5,6\n").fields
    assert {name: values.item() for name, values in fields.items()} == {
        "time (s)": 4,
        "time (ms)": 5,
        "gain": 6,
    }


@pytest.mark.parametrize(
    ("text", "names", "gaps"),
    [("x,y,z\n1,2,3\n,,\n,,\n", "xyz", [0, 1, 1]), ("x,y,z,i\n1,2,3,4\n,,,\n5,6,7,8\n", "xyzi", [0, 1, 0])],
)
def test_a_spreadsheets_empty_rows(read, text, names, gaps):
    with pytest.raises(ValueError, match=r"empty rows, first at line 3.*columns="):
        read(text)
    assert read(text, columns=list(names)).xyz.isnan().all(1).tolist() == gaps


def test_columns_take_the_place_of_a_header(read):
    xyz, fields = read("x,y,z,a,b\n1,2,3,4,5\n6,7,8,9,n.a.\n", columns=["z", "y", "x", "Gain", "_"])
    assert xyz.tolist() == [[3, 2, 1], [8, 7, 6]]
    assert {name: values.tolist() for name, values in fields.items()} == {"gain": [4, 9]}


@pytest.mark.parametrize(
    ("text", "columns", "cause"),
    [
        ("1 2 3 4\n", ["x", "y", "z"], "3 names, but line 1 has 4 values"),
        ("1 2 3\n", ID_XYZ, "4 names, but line 1 has 3 values"),
        ("7 1 2 3\n8 4 5 6 1 5\n", ID_XYZ, "line 2 has 6 values, not 4, and rows must all be of one length"),
        ("1\n1 2 3\n1\n4 5 6\n", None, "line 3 is the count of a second scan"),
        ("1\n1 2 3\n1\n4 5 6\n", ["x", "y", "z"], "line 3 is the count of a second scan"),
        ("x,y,z\n1,2,3\n4,(5),6\n", None, r"line 3 holds '\(5\)', which is not a plain number"),
        ("x;y;z;i\n1;2;3;(12)\n4;5;6;17\n", None, r"line 2 holds '\(12\)'"),
        ("x;y;z;i\n1;2;3;1,200,300\n4;5;6;17\n", None, "line 2 holds '1.200.300'"),
        ("x;y;z\n1;2;3\n4;5;6.5 200\n", None, "line 3 holds '6.5 200'"),
        ("1,2,3\nEnd of file\n", None, "line 2 is not a point"),
        ('x,y,z,note\n1,2,3,"oak\n4,5,6,ash\n', None, "quote that is not closed"),
    ],
)
def test_sound_files_are_refused_with_their_true_cause(read, text, columns, cause):
    with pytest.raises(ValueError, match=cause) as caught:
        read(text, columns=columns)
    assert not any(word in str(caught.value) for word in ("damaged", "truncated", "malformed"))


GROUPED_POINTS = [[500001.25, -4100002.5, 30.125], [2.25, 1003, 1201.5]]


@pytest.mark.parametrize("mark", [" ", "\xa0", "\u202f", "'", "\u2019"])
@pytest.mark.parametrize(
    "text",
    [
        "x;y;z\n500_001,25;-4_100_002,5;30,125\n2,25;1_003;1_201,5\n",
        "500_001,25;-4_100_002,5;30,125\n2,25;1_003;1_201,5\n",
        "x,y,z\n500_001.25,-4_100_002.5,30.125\n2.25, 1_003, 1_201.5\n",
        'x,y,z\n"500_001,25","-4_100_002,5","30,125"\n"2,25",1_003,"1_201,5"\n',
        "x\ty\tz\n500_001.25\t-4_100_002.5\t30.125\n2.25\t1_003\t1_201.5\n",
    ],
)
def test_grouped_digits(read, text, mark):
    assert read(text.replace("_", mark)).xyz.tolist() == GROUPED_POINTS


@pytest.mark.parametrize(
    "text",
    [
        '"500,001.25","-4,100,002.5",30.125\n2.25,"1,003","1,201.5"\n',
        "x\ty\tz\n500,001.25\t-4,100,002.5\t30.125\n2.25\t1,003\t1,201.5\n",
        "500.001,25;-4.100.002,5;30,125\n2,25;1.003;1.201,5\n",
        "  500.001,25  -4.100.002,5  30,125\n  2,25  1.003  1.201,5\n",
    ],
)
def test_one_number_with_both_marks_shows_which_groups(read, text):
    assert read(text).xyz.tolist() == GROUPED_POINTS


def test_grouped_integers_stay_integers(read):
    count = read("x;y;z;count\n1;2;3;1 200\n4;5;6;17\n").fields["count"]
    assert (count.dtype, count.tolist()) == (torch.int64, [1200, 17])


def test_cells_that_together_look_like_one_number(read):
    assert read("1,200,300.5\n4,500,600.5\n").xyz.tolist() == [[1, 200, 300.5], [4, 500, 600.5]]


def test_spare_rows_below_whole_numbers(read):
    assert read("x,y,z,class\n1,2,3,4\n,,,\n,,,\n").fields["class"].tolist() == [4]


def test_spaces_that_may_group_digits_or_part_cells(read):
    for text in ("1 201.5\t2\t3\n1 202.5\t5\t6\n", "7\t2\t3\n1 202.5\t5\t6\n"):
        with pytest.raises(ValueError, match=r"ambiguous: '1 20.\.5' is one number in groups.*columns="):
            read(text)
        assert read(text, columns=list("xyz")).xyz[1].tolist() == [1202.5, 5, 6]
    assert read("1 201.5\t2\t3\n", columns=list("xyzi")).xyz.tolist() == [[1, 201.5, 2]]
    for text in ("1,5 200,25 300,5", "1.5\xa0200.25\xa0300.5"):
        assert read(text).xyz.tolist() == [[1.5, 200.25, 300.5]]
    assert read("1\xa0200\xa030\xa0400.5").xyz.tolist() == [[1, 200, 30]]
    assert read("1\xa0200,5  3  4").xyz.tolist() == [[1200.5, 3, 4]]


@pytest.mark.parametrize("gap", [" ", "   "])
def test_spaces_that_do_both(read, gap):
    text = "512 345,25;4 100 002,5;30,5\n512 346,25;4 100 003,5;31,5\n".replace(";", gap)
    with pytest.raises(ValueError, match="may group digits; put semicolons"):
        read(text)
    assert read(text, columns=list("xyzabc")).xyz[0].tolist() == [512, 345.25, 4]


def test_ids_before_whole_millimetres(read):
    with pytest.raises(ValueError, match=r"points' numbers.*columns="):
        read("".join(f"{i + 1},{i * i},{7 * i},5\n" for i in range(20)))


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("row", ["{},{}.5,{}.5,30.1\n", '"{}";{};{};30\n', "  {} {}.25 {} 7 1\n"])
def test_ids_before_a_grid(read, row, order):
    with pytest.raises(ValueError, match=r"points' numbers.*columns="):
        read("".join(row.format(i + 1, *divmod(i, 15)[::order]) for i in range(300)))


@pytest.mark.parametrize("order", [1, -1])
def test_a_grid_with_whole_x_has_no_ids(read, order):
    points = [[x, y + 0.5, 0.25] for y, x in (divmod(i, 150)[::order] for i in range(300))]
    assert read("".join(f"{x} {y} {z} 7\n" for x, y, z in points)).xyz.tolist() == points


SHEET = "name,x,y,z\nA,10.5,20,1\nB,11.5,21,2\nC,12.5,22,3\nD,13.5,23,4\n"


@pytest.mark.parametrize(
    "rows",
    ["Total,48,86,10", "Gesamt,48,86,10", ",48,86,10", '"Average:",12,21.5,2.5', "Subtotal,,,10\nE,1,2,3"],
)
@pytest.mark.parametrize("columns", [None, ["_", "x", "y", "z"]])
def test_totals_are_no_point(read, rows, columns):
    with pytest.raises(ValueError, match="row of totals"):
        read(f"{SHEET}{rows}\n", columns=columns)


@pytest.mark.parametrize("label", ["Total général", "TOTAL (2 points)", "Gesamt"])
def test_the_total_of_two_named_points(read, label):
    with pytest.raises(ValueError, match="row of totals"):
        read(f"x,y,z,name\n10.5,20,1,A\n11.5,21,2,B\n22,41,3,{label}\n")


def test_points_that_only_resemble_totals(read):
    assert len(read(SHEET + "Total station,48,86,11\nsummit,1,2,3\n").xyz) == 6
    assert len(read("1 0 0\n-1 0 0\n0 1 0\n0 -1 0\n0 0 0\n").xyz) == 5
