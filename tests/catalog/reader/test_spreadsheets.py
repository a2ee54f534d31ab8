import pytest

from silvergrace import InputError
from silvergrace.publish.config_file import load_config
from silvergrace.publish.tables import read_events, read_items, read_users


def test_points_that_may_mark_thousands_are_refused_in_a_file_with_semicolons(write, cells):
    table = "item_id;stock\na;5\nb;1.200\nc;\n"
    with pytest.raises(InputError, match=r"items\.csv, row 3, field stock: .* Write 1200"):
        read_items(write(table))
    items = read_items(write(table.replace(";", ",")))
    assert cells(items.attributes["stock"]) == [["5"], ["1.2"], None]
    assert cells(read_items(write(table + "d;0.125\n")).attributes["stock"]) == [["5"], ["1.2"], None, ["0.125"]]
    with pytest.raises(InputError, match=r"events\.csv, row 3, field position: .* Write 1200"):
        read_events(write("user_id;item_id;position\nu;a;3\nu;b;1.200\n", "events.csv"), items)


@pytest.mark.parametrize(
    ("table", "mark"),
    [
        ('item_id,stock\na,5\nb,"1,200"\n', ","),
        ("item_id\tstock\tprice\na\t5\t19,90\nb\t1.200\t3\n", "."),
        ('item_id,stock,price\na,5,"19,90"\nb,1.200,3\n', "."),
        ('item_id,stock,sizes\na,5,"3,12"\nb,"1,200",3\n', ","),
    ],
)
def test_other_marks_that_nothing_settles_are_refused(write, table, mark):
    with pytest.raises(
        InputError, match=f"row 3, field stock: the '{mark}' in 1{mark}200 may mark thousands or decimals"
    ):
        read_items(write(table))


@pytest.mark.parametrize("rows", ["a;1.200;1.234,5\nb;5;2", "a;1,200;1,234.5\nb;5;2"])
def test_another_column_may_show_the_mark_of_thousands(write, cells, rows):
    found = read_items(write(f"item_id;stock;price\n{rows}\n")).attributes
    assert (cells(found["stock"]), cells(found["price"])) == ([["1200"], ["5"]], [["1234.5"], ["2"]])


@pytest.mark.parametrize("mark", ["NA", "n/a", "#N/A", "#DIV/0!", "NaN", "None", "-"])
def test_a_mark_of_a_missing_number_or_boolean_is_null(write, cells, mark):
    table = f"item_id;price;sale;region;code\na;19,90;TRUE;EU;1\nb;{mark};{mark};{mark};{mark}\nc;5;FALSE;;2\n"
    found = read_items(write(table), load_config({"item_attributes": {"code": "text"}})).attributes
    assert {name: cells(one) for name, one in found.items()} == {
        "price": [["19.9"], None, ["5"]],
        "sale": [["true"], None, ["false"]],
        "region": [["EU"], [mark], None],
        "code": [["1"], [mark], ["2"]],
    }


@pytest.mark.parametrize(
    "values",
    [
        *(["5", "7.5", odd] for odd in ("\u22123", "(3)", "3-", "\uff11\uff19", "19.90 USD", "$5", "1'234.50")),
        ["5", "19.90", "ask us"],
        ["TRUE", "FALSE", "maybe"],
    ],
)
def test_a_stray_cell_that_would_change_a_test_is_refused(write, cells, values):
    path = write("item_id,price\n" + "".join(f"{row},{value}\n" for row, value in enumerate(values)))
    with pytest.raises(InputError, match=r"items\.csv, row 4, field price: .* would make text of a column of numbers"):
        read_items(path)
    as_text = read_items(path, load_config({"columns": {"lists": {"price": ""}}}))
    assert cells(as_text.attributes["price"]) == [[value] for value in values]


def test_formatted_numbers_are_named_in_a_warning(write, cells, caplog):
    assert cells(read_items(write("item_id,price\na,$5\nb,$7.50\n")).attributes["price"]) == [["$5"], ["$7.50"]]
    assert "items.csv, row 2, field price: values such as '$5' are text" in caplog.text


@pytest.mark.parametrize("values", [["02134", "94043", "10001"], ["S", "M", "10"], ["38", "40.5", "XL"], ["", "", ""]])
def test_ordinary_text_gets_no_warning(write, caplog, values):
    read_items(write("item_id,x\n" + "".join(f"{row},{value}\n" for row, value in enumerate(values))))
    assert not caplog.text


@pytest.mark.parametrize("label", ["Total", "GRAND TOTAL", "Sum:", "Gesamtergebnis"])
@pytest.mark.parametrize(("read", "key"), [(read_items, "item_id"), (read_users, "user_id")])
def test_a_last_row_of_sums_is_refused(write, read, key, label):
    with pytest.raises(InputError, match=rf"row 4, field {key}: .* a row of sums"):
        read(write(f"{key},name,price\na,Tent,5\nb,Lamp,7.5\n{label},,12.50\n"))


@pytest.mark.parametrize("rows", ["a,Tent,5\nTotal,Fuel card,2", "Total,,5\na,Tent,5", "a,Tent,5\nTotal,,", "Total,,5"])
def test_an_item_may_be_called_total(write, rows):
    assert "Total" in read_items(write(f"item_id,name,price\n{rows}\n")).ids.to_pylist()


@pytest.mark.parametrize("between", ["; ", ";", " ", ", "])
def test_an_embedding_with_decimal_commas(write, between):
    table = 'item_id;embedding\na;"[0,5|-1,25|2]"\nb;"1|0|2,5E-1"\nc;[1.5 2 3]\nd;[1,0,2]\n'.replace("|", between)
    assert read_items(write(table)).embedding.tolist() == [[0.5, -1.25, 2], [1, 0, 0.25], [1.5, 2, 3], [1, 0, 2]]


@pytest.mark.parametrize(("yes", "no"), [("WAHR", "FALSCH"), ("VRAI", "FAUX")])
def test_booleans_in_a_spreadsheets_own_language(write, cells, yes, no):
    items = read_items(write(f"item_id;sale;leather\na;{yes};faux\nb;{no};\n"))
    assert cells(items.attributes["sale"]) == [["true"], ["false"]]
    assert cells(items.attributes["leather"]) == [["faux"], None]
    log = write(f"user_id;item_id;position;click\nu;a;1;{no}\nu;b;2;{yes}\n", "events.csv")
    assert read_events(log, items, tasks=["click"]).labels["click"].tolist() == [0, 1]


def test_files_that_were_joined_with_their_headers_are_refused(write):
    with pytest.raises(InputError, match="row 3: this repeats the header"):
        read_items(write("\ufeffitem_id,title\na,Tent\n\ufeffitem_id,title\nb,Lamp\n"))
    assert read_items(write("item_id,title\na,title\nitem_id,Lamp\n")).ids.to_pylist() == ["a", "item_id"]


def test_quotes_that_are_escaped_by_backslashes_are_refused(write):
    with pytest.raises(InputError, match=r'row 3: .* write " as "", not \\"'):
        read_items(write('item_id,tags\na,x\nb,"[\\"golf\\"]"\n'))
    items = read_items(write('item_id,title\na,"C:\\"\nb,"\\""x"\nc,5\\" wide\n'))
    assert items.text.to_pylist() == ["C:\\", '\\"x', '5\\" wide']
