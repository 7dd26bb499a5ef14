import numpy as np
import pytest
import torch

from points_kernels.io import read_points

POINTS = torch.tensor([[1.5, -2.25, 3.0], [4.0, 5.5, 6.75]])
NAN = float("nan")


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        path = tmp_path / "scan.txt"
        path.write_bytes(text.encode(encoding))
        return read_points(path)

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
        (" \n\n", "no points"),
        ("1,234\t5,678\t9\n", "ambiguous"),
        ('"1,200",5,3\n7,8,9\n', "ambiguous"),
        ("1.234;2,5;3\n", "ambiguous"),
        ("x,y,z\n1,5,2,5,3,5\n", "does not match"),
        ("id,a,b,c\n1,2,3,4\n", "which columns"),
        (",0,1,2\n0,1.5,2.5,3.5\n", "which columns"),
        ("x,y,z,X\n1,2,3,4\n", "more than one column"),
        ("1 2 3\0\0\0", "not text"),
    ],
)
def test_refusals(read, text, cause):
    with pytest.raises(ValueError, match=rf"scan\.txt: .*{cause}"):
        read(text)
