import csv

import numpy as np

from maskrcnn_benchmark.utils.spreadsheets import write_csv


def test_names_stay_text_and_numbers_stay_numbers(tmp_path):
    formulas = ["=1+1", "+A1", "-A1", "@SUM(A1)", "\t=A1", " =A1"]
    names = ["007", 'a, "b"\nc', "größe", "a=b"]
    rows = [[name, -1.5, np.int64(3), None] for name in [*formulas, *names, "\udcff.jpg"]]
    write_csv(tmp_path / "table.csv", ["name", "=x", "count", "none"], rows)

    with open(tmp_path / "table.csv", encoding="utf-8", newline="") as file:
        header, *read = csv.reader(file, quoting=csv.QUOTE_NONNUMERIC)
    assert header == ["name", "'=x", "count", "none"]
    assert [row[0] for row in read] == [*(f"'{name}" for name in formulas), *names, r"\udcff.jpg"]
    assert {tuple(row[1:]) for row in read} == {(-1.5, 3, "")}
