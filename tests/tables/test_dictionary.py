"""With a data dictionary nothing is guessed, from the file to the saved model."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import bayesfed
from bayesfed.aggregation.admission import check_release
from bayesfed.client.runtime import RefusalError, SiteRuntime
from bayesfed.data.tables import dictionary_contents, read_sites, read_table, table_from_frame
from bayesfed.errors import UserError
from bayesfed.settings import parse
from bayesfed.settings.sharing import capabilities, features, for_sites
from bayesfed.wire.jobs import PROTOCOL, Greeting
from bayesfed.wire.plan import Plan
from tests.tables.test_reading import OPTIONS, fit, save

FIELDS = [
    {"name": "ref", "type": "integer", "description": "Private remark"},
    {"name": "age", "type": "integer", "constraints": {"minimum": 18, "maximum": 110}},
    {"name": "sugar", "type": "number", "missingValues": ["", "-999"]},
    {"name": "region", "type": "string", "constraints": {"enum": ["EU", "NA"], "required": True}},
    {"name": "pain", "type": "integer", "categories": [{"value": 1, "label": "mild"}, 2, 3]},
    {"name": "smokes", "type": "boolean", "trueValues": ["Y"], "falseValues": ["N"]},
    {"name": "outcome", "type": "string", "categories": ["no", "yes"]},
]
SCHEMA = {"fields": FIELDS, "missingValues": ["", "?"], "primaryKey": "ref"}
DECLARED = replace(OPTIONS, dictionary=json.dumps(SCHEMA), id_column="ref")
CLEAN = """ref,age,sugar,region,pain,smokes,outcome
1,18,5.5,EU,1,Y,no
2,?,-999.0,NA,2.0,N,yes
3,60,7.5,na,3,Y,yes
4,42,6.5,EU,mild,N,no
"""
# age, age missing, sugar, sugar missing, region = NA, pain = 1, 2 and 3, smokes = true
EXPECTED = [
    [18, 0, 5.5, 0, 0, 1, 0, 0, 1],
    [40, 1, 6.5, 1, 1, 0, 1, 0, 0],
    [60, 0, 7.5, 0, 1, 0, 0, 1, 1],
    [42, 0, 6.5, 0, 0, 1, 0, 0, 0],
]


def with_field(**field):
    fields = [field if own["name"] == field["name"] else own for own in FIELDS]
    return replace(DECLARED, dictionary=json.dumps(SCHEMA | {"fields": fields}), task="auto")


def test_types_levels_and_missing_codes_are_the_dictionarys(tmp_path):
    table, schema = fit(save(tmp_path, CLEAN), DECLARED)
    assert (table.declared, table.diagnostics) == (True, [])
    assert schema.encode(table).tolist() == EXPECTED
    frame = pd.read_csv(tmp_path / "site.csv", keep_default_na=False)
    frame = frame.assign(smokes=frame.smokes == "Y", sugar=frame.sugar.astype("float32"))
    assert schema.encode(table_from_frame(frame, DECLARED, "it")).tolist() == EXPECTED
    assert schema.encode_frame(frame).tolist() == EXPECTED


@pytest.mark.parametrize(
    ("old", "new", "column", "cause"),
    [
        ("60", "17", "age", "'17' is below the minimum 18"),
        ("60", "9999", "age", "'9999' is above the maximum 110"),
        ("60", "60.5", "age", "'60.5' is not a whole number"),
        ("7.5", "?", "sugar", r"'\?' is not a number"),
        ("7.5", "NA", "sugar", "'NA' is not a number"),
        ("7.5", "<7.5", "sugar", "'<7.5' is not a number.*bareNumber"),
        ("7.5", "inf", "sugar", "'inf' is too large"),
        ("na", "Asia", "region", "'Asia' is not one of 'EU', 'NA'"),
        ("na", "", "region", "'' is missing, but the field is required"),
        ("na,3", "na,4", "pain", "'4' is not one of '1', '2', '3'"),
        ("3,Y", "3,true", "smokes", "'true' is not one of"),
    ],
)
def test_a_cell_that_breaks_it(tmp_path, old, new, column, cause):
    path = save(tmp_path, CLEAN.replace(old, new))
    with pytest.raises(UserError, match=rf"site\.csv, row 4, column '{column}': {cause}"):
        read_table(path, DECLARED)
    table = read_table(path, replace(DECLARED, invalid="missing"))
    (found,) = table.diagnostics
    assert not table.columns[column].present[2]
    assert found.finding.endswith(f"'{column}' (1).") and "row 4" in found.detail


def test_a_repeated_key_is_refused(tmp_path):
    with pytest.raises(UserError, match="row 4, column 'ref': '1' is in row 2 too"):
        read_table(save(tmp_path, CLEAN.replace("3,60", "1,60")), DECLARED)


def test_what_it_does_not_make_an_input_is_left_out(tmp_path):
    path = save(tmp_path, CLEAN.replace("\n", ",7\n").replace("outcome,7", "outcome,extra"))
    options = replace(with_field(name="region", type="string"), id_column="")
    table = read_table(path, options)
    assert list(table.columns) == ["age", "sugar", "pain", "smokes"]
    assert [d.finding.partition(": ")[2] for d in table.diagnostics] == [
        "'ref', 'region'.",
        "'extra'.",
    ]
    assert table.diagnostics[0].advice.endswith("data.drop=ref,region,extra")
    assert read_table(path, replace(options, drop="ref,region,extra")).diagnostics == []
    with pytest.raises(UserError, match=r"no column 'age' \(data.dictionary\).*data.mapping"):
        read_table(save(tmp_path, CLEAN.replace("age", "years")), DECLARED)


def test_the_task_is_the_dictionarys(tmp_path):
    path = save(tmp_path, CLEAN)
    for target, task in (("age", "regression"), ("pain", "classification")):
        assert fit(path, replace(DECLARED, target=target, task="auto"))[1].task == task
    table, schema = fit(path, replace(DECLARED, target="pain", task="regression"))
    assert schema.encode_target(table).tolist() == [1, 2, 3, 1]


def test_levels_and_classes_that_no_site_has_yet(tmp_path):
    options = with_field(name="outcome", categories=["no", "yes", "maybe"])
    _, schema = fit(save(tmp_path, CLEAN.replace("na,3", "na,2")), options)
    assert (schema.levels["pain"], schema.classes) == (["1", "2", "3"], ["maybe", "no", "yes"])


def test_the_ways_of_writing_a_number(tmp_path):
    options = with_field(
        name="sugar", type="number", decimalChar=",", groupChar=".", bareNumber=False
    )
    cells = ["1.234", "€ 2,5", "1.000,5 €", "<3"]
    frame = pd.read_csv(save(tmp_path, CLEAN), keep_default_na=False).assign(sugar=cells)
    frame.to_csv(tmp_path / "a.csv", index=False)
    assert read_table(tmp_path / "a.csv", options).columns["sugar"].numbers.tolist() == [
        1234,
        2.5,
        1000.5,
        3,
    ]
    frame.assign(sugar=[1.234, 2.5, 1000.5, 3]).to_excel(tmp_path / "a.xlsx", index=False)
    assert read_table(tmp_path / "a.xlsx", options).columns["sugar"].numbers.tolist() == [
        1.234,
        2.5,
        1000.5,
        3,
    ]


MAPPING = """
age = "Alter"
[sugar]
column = "Zucker"
divide = 18
missing = [0]
[smokes.codes]
ja = "Y"
nein = "N"
[pain.codes]
0 = 1
1 = 2
2 = 3
"""
GERMAN = """ref;Alter;Zucker;region;pain;smokes;outcome
1;18;99;EU;0;ja;no
2;?;0;NA;1;nein;yes
3;60;135,0;NA;2;Ja;yes
4;42;117;EU;0;nein;no
"""


def test_a_site_maps_its_names_codes_and_units(tmp_path):
    (sites := tmp_path / "sites").mkdir()
    _, schema = fit(save(sites, CLEAN, "north.csv"), DECLARED)
    save(sites, GERMAN, "south.csv")
    mapping = save(sites, MAPPING, "South.toml")
    for table in read_sites(sites, options := replace(DECLARED, mapping=str(sites))).values():
        assert (schema.encode(table).tolist(), table.diagnostics) == (EXPECTED, [])
    with pytest.raises(UserError, match=r"no column 'Alter' \(data.mapping"):
        read_table(sites / "north.csv", replace(DECLARED, mapping=str(mapping)))
    mapping.rename(sites / "suoth.toml")
    with pytest.raises(UserError, match="named after none of 'north', 'south'"):
        read_sites(sites, options)


@pytest.mark.parametrize(
    ("mapping", "message"),
    [
        ({"agee": "Alter"}, "needs a field of its own"),
        ({"sugar": {"times": 2}}, "times: it should be one of column, missing"),
        ({"pain": {"multiply": 2}}, "only amounts have units"),
        ({"age": "x", "sugar": "X"}, "mapped twice"),
    ],
)
def test_a_wrong_mapping(tmp_path, mapping, message):
    options = replace(DECLARED, mapping=str(save(tmp_path, json.dumps(mapping), "map.json")))
    with pytest.raises(UserError, match=message):
        read_table(save(tmp_path, CLEAN), options)


def test_a_missing_code_may_be_a_value_in_another_unit(tmp_path):
    options = with_field(name="sugar", type="number", missingValues=["99"])
    path = save(tmp_path, GERMAN)
    options = replace(options, mapping=str(save(tmp_path, MAPPING, "map.toml")))
    assert read_table(path, options).columns["sugar"].numbers[0] == 5.5
    save(tmp_path, MAPPING.replace("missing = [0]", ""), "map.toml")
    with pytest.raises(UserError, match="99 could be a value in this file's unit"):
        read_table(path, options)


def one(**field):
    return json.dumps({"fields": [{"name": "x"} | field]})


WRONG = {
    "not valid JSON": '{"fields": [],}',
    "is no Table Schema": '{"x": "number"}',
    "gives 'name' twice": '{"fields": [{"name": "x", "name": "y"}]}',
    "two fields are named": '{"fields": [{"name": "x"}, {"name": "X"}]}',
    "field 'x', type: it should be 'string'": one(type="float"),
    "'missing_values' should be missingValues": one(missing_values=["9"]),
    "maximum should be inside constraints": one(type="number", maximum=5),
    "'maximun' should be maximum": one(type="number", constraints={"maximun": 5}),
    "needs the type number": one(constraints={"maximum": 5}),
    "above its maximum": one(type="number", constraints={"minimum": 6, "maximum": 5}),
    "would be one category": one(categories=["Aa", "aa"]),
    "at most 1000 items": one(categories=list(range(1001))),
    "characters, the limit": one(description="x" * 2**20),
    "recursion": '{"fields": ' + "[" * 10**5,
}


@pytest.mark.parametrize("message", WRONG)
def test_a_site_refuses_a_wrong_dictionary(message):
    settings = for_sites(parse({"data.source": "table"})) | {"data.dictionary": WRONG[message]}
    with pytest.raises(RefusalError, match=message):
        SiteRuntime({}).follow(Plan(protocol=PROTOCOL, run_id="0" * 8, settings=settings))


def test_a_site_opens_no_path_that_a_server_names(tmp_path):
    path = str(save(tmp_path, one(), "schema.json"))
    assert path not in for_sites(parse({"data.dictionary": path})).values()
    settings = for_sites(parse({})) | {"data.dictionary": path}
    with pytest.raises(RefusalError, match=r"give this site its own data\.dictionary"):
        SiteRuntime({}).follow(Plan(protocol=PROTOCOL, run_id="0" * 8, settings=settings))


def test_ways_of_saving_a_dictionary(tmp_path):
    contents = dictionary_contents(json.dumps(SCHEMA))
    assert dictionary_contents(contents) == contents and "Private" not in contents
    package = json.dumps({"resources": [{"path": "a.csv", "schema": SCHEMA}]})
    for saved in (package, json.dumps(SCHEMA).encode("utf-16"), "\ufeff" + json.dumps(SCHEMA)):
        assert dictionary_contents(str(save(tmp_path, saved, "schema.json"))) == contents
    path = save(tmp_path, "fields:\n- name: x\n  categories: [no, yes]\n", "schema.yaml")
    assert dictionary_contents(str(path)) == dictionary_contents(one(categories=["no", "yes"]))


@pytest.mark.parametrize(
    ("keys", "feature"),
    [
        ({"data.dictionary": one()}, "data.dictionary"),
        ({"data.missing": "chol=0,-999"}, "data.missing for all columns"),
    ],
)
def test_a_site_of_the_first_release_is_refused_by_name(keys, feature):
    assert features(for_sites(parse({"data.missing": '"a, b=0",c=1', "data.mapping": "m"}))) == []
    needed = features(for_sites(parse(keys)))
    check_release(Greeting(protocol=PROTOCOL, capabilities=capabilities()), needed)
    with pytest.raises(UserError, match=f"lacks what this run uses: {feature}"):
        check_release(Greeting(protocol=PROTOCOL), needed)


def test_from_a_draft_to_a_resumed_run_and_its_predictions(tmp_path, call):
    (sites := tmp_path / "sites").mkdir()
    rng, file, out = np.random.default_rng(0), tmp_path / "schema.json", tmp_path / "run"
    for site in ("north", "south"):
        frame = pd.DataFrame({"id": range(60), "sugar": rng.normal(6, 1, 60).round(1)})
        frame = frame.assign(stage=[1, 2, 3] * 20, ill=np.where(frame.sugar > 6, "yes", "no"))
        frame.loc[:9, "sugar"] = -999
        frame.to_csv(sites / f"{site}.csv", index=False)
    code, _, doubts = call("describe", sites / "north.csv", "--out", file)
    drafted = json.loads(file.read_text())
    assert code == 0 and "doubt: 'stage': It has only '1', '2', '3'" in doubts
    assert [{k: v for k, v in field.items() if k != "doubts"} for field in drafted["fields"]] == [
        {"name": "id", "type": "string"},
        {"name": "sugar", "type": "number", "missingValues": ["-999", ""]},
        {"name": "stage", "type": "number"},
        {"name": "ill", "type": "string", "categories": ["no", "yes"]},
    ]
    assert call("describe", sites / "north.csv", "--out", file)[0] == 2

    drafted["fields"][1]["constraints"] = {"maximum": 30}
    file.write_text(json.dumps(drafted))
    keys = {"data.source": "table", "data.path": sites, "data.target": "ill", "workers": 1}
    keys |= {"data.dictionary": file, "personalize": "none", "samples": 4}
    run = bayesfed.run(keys | {"rounds": 2}, out)
    assert "not-an-input" in [found["name"] for found in run.summary["diagnostics"]]
    file.write_text(json.dumps(drafted).replace("30", "31"))
    with pytest.raises(UserError, match=r"data\.dictionary is not what it was"):
        bayesfed.run({"rounds": 3}, out, resume=True)
    file.unlink()
    assert len(bayesfed.run(keys | {"rounds": 3}, out, resume=True).metrics) == 3
    bayesfed.run(out / "config.toml", out, resume=True)
    assert call("personalize", out, out / "config.toml", "--site", "north")[0] == 0

    new = save(tmp_path, "sugar,stage\n-999,1\n,1\n5,1\n")
    coded, empty, plain = call("predict", out, new)[1].splitlines()[1:]
    assert coded == empty != plain
    save(tmp_path, "sugar,stage\n90,1\n")
    assert "row 2, column 'sugar': '90' is above the maximum 30" in call("predict", out, new)[2]
    assert call("predict", out, new, "data.invalid=missing")[1].splitlines()[1] == empty
    mapping = save(tmp_path, "sugar.divide = 18", "map.toml")
    assert call("predict", out, new, f"data.mapping={mapping}")[1].splitlines()[1] == plain
