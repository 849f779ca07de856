"""The `rewriter` command, as a user runs it."""

import gzip
import json
import subprocess
import sys
from pathlib import Path

import pytest

import rewriter as rw
from rewriter import extras
from rewriter.cli import main

EXAMPLES = Path(__file__).parents[2] / "examples"
FLIGHTS = [f"{EXAMPLES}/flights.py:delays", "--data", f"{EXAMPLES}/flights_january.csv.gz", "--client-column"]

PROGRAMS = """
import numpy as np
import rewriter as rw

print("reading the programs")
AMOUNTS = rw.FederatedType(rw.TensorType(np.float32, [None]), rw.CLIENTS)

@rw.federated_computation(rw.FederatedType(np.float32, rw.SERVER), AMOUNTS)
def scaled(rate, amount):
    own = rw.federated_map(lambda r, x: r * x.sum(), (rw.federated_broadcast(rate), amount))
    return {"total": rw.federated_sum(own), "own": own}

@rw.federated_computation(AMOUNTS)
def largest(amount):
    return rw.federated_max(rw.federated_map(np.max, amount))

@rw.federated_computation()
def count():
    return rw.federated_sum(rw.federated_value(1, rw.CLIENTS))

@rw.local_computation({"xs": rw.TensorType(np.float32, [None]), "label": str})
def same(value):
    return value

def plain(x):
    return x

if __name__ == "__main__":
    raise SystemExit("not when it is read")
"""
WHERE = """
import os
import rewriter as rw

DRIVER, AMOUNTS = os.getpid(), rw.TensorType(float, [None])
look = rw.foreign(lambda amount: (amount.sum(), os.getpid() != DRIVER), AMOUNTS, (float, bool))

@rw.federated_computation(rw.FederatedType(AMOUNTS, rw.CLIENTS))
def where(amount):
    return rw.federated_map(look, amount)

del look
"""
WRONG_RULE = '(rewrite (Binary "add" dtype x y) x :name "drop-addend")'
TABLE = ["--data", "table.csv", "--client-column", "user"]
SCALED = ["programs.py:scaled", *TABLE, "--arg", "rate=0.1"]
TOTAL = "(amount:{float32[?]}@CLIENTS -> federated_sum(federated_map((x -> sum(x,axes=[0],keepdims=false)),amount)))"


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a command in a folder with programs.py and table.csv, and returns what it printed on both streams."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("programs.py").write_text(PROGRAMS)
    Path("table.csv").write_text("user,amount\n007,1\n7,18\n007,4\n")

    def command(*arguments, status=0):
        assert main(arguments) == status, capsys.readouterr()
        return capsys.readouterr()

    return command


def strict_json(text):
    return json.loads(text, parse_constant=pytest.fail)


@pytest.mark.parametrize("column", ["tailnum", "carrier"])
def test_the_flights_example_agrees_with_the_pooled_table(command, column):
    result = strict_json(command("run", *FLIGHTS, column, "--json").out)
    assert result["arrivals"] == 27_004 - 606
    assert result["mean_delay"] == pytest.approx(6.129971967573301, rel=1e-12)
    assert result["variance"] == pytest.approx(1634.0295880816448, rel=1e-12)
    with gzip.open(EXAMPLES / "flights_january.csv.gz", "rt") as file:
        delays = [int(cell) for cell in [line.split(",")[6] for line in file][1:] if cell != "NA"]
    late = result["late"]
    assert late["arrivals"] == [sum(delay > minutes for delay in delays) for minutes in late["over_minutes"]]


def test_the_flights_example_keeps_a_small_variance_beside_a_large_mean(command):
    """These are the values of NIST's NumAcc4, in a file with no header."""
    delays = ["10000000.2", *["10000000.1", "10000000.3"] * 500, "NA"]
    Path("delays").write_text("".join(f"{row // 7},{delay}\n" for row, delay in enumerate(delays)))
    table = ["--data", "delays", "--client-column", "plane", "--names", "plane, arr_delay"]
    result = strict_json(command("run", FLIGHTS[0], *table, "--json").out)
    assert result["variance"] == pytest.approx(0.01 * 1000 / 1001, rel=1e-7)


def test_the_flights_example_in_a_process_of_its_own():
    done = subprocess.run(
        [sys.executable, "-m", "rewriter", "run", *FLIGHTS, "tailnum"], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "rewriter: warning: 155 rows have no tailnum and are left out\n")
    assert done.stdout.startswith("delays over 3,148 clients\n\narrivals    26398\nmean_delay  6.12997")
    assert "late\n  over_minutes  arrivals\n             0     11150\n" in done.stdout


def test_compile_prints_the_source_and_the_canonical_form(command):
    Path("total.txt").write_text(TOTAL)
    source, canonical = command("compile", "total.txt").out.split("# canonical form")
    assert rw.parse(source) is rw.parse(TOTAL)
    assert rw.parse(canonical) is rw.compile(rw.parse(TOTAL)).term


def test_json_is_all_that_is_printed_and_clients_go_by_their_ids(command):
    out, err = command("run", *SCALED, "--json")
    assert strict_json(out) == {"total": pytest.approx(2.3), "own": {"007": 0.5, "7": 1.8000001}}
    assert err == "reading the programs\n"


def test_a_lone_parameter_binds_to_the_column_of_its_name(command):
    assert command("run", "programs.py:largest", *TABLE).out == "largest over 2 clients\n\n18.0\n"


def test_clients_can_come_from_json_or_be_only_a_number(command):
    Path("amounts.json").write_text("[[1, 2], [7]]", encoding="utf-16")
    assert command("run", "programs.py:largest", "--arg", "amount=@amounts.json").out == "7.0\n"
    assert command("run", "programs.py:count", "--num-clients", "12").out == "12\n"


def test_what_json_prints_can_be_given_back(command):
    xs = '[1.8, null, "Infinity", "-Infinity", -0.0]'
    arguments = ["run", "programs.py:same", "--arg", f"xs={xs}", "--arg", r'label="\u001b[0m"']
    assert command(*arguments, "--json").out == f'{{"xs": {xs}, "label": "\\u001b[0m"}}\n'
    assert command(*arguments).out == "xs     [1.8, nan, inf, -inf, -0.0]\nlabel  '\\x1b[0m'\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252", "saved"])
def test_text_and_saved_files_are_programs(command, encoding):
    if encoding == "saved":
        rw.save(rw.Computation(rw.parse(TOTAL)), "total")
    else:
        Path("total").write_text(f"\n\n# café\n{TOTAL}\n", encoding, newline="\r\n")
    assert command("run", "total", *TABLE, "--json").out == "23.0\n"


def test_a_saved_form_runs_in_a_fresh_process(command):
    text = """(arg:<state=float32@SERVER,amount={float32[?]}@CLIENTS> -> <
      arg.state,
      federated_sum(federated_map((x -> sum(x,axes=[0],keepdims=false)),arg.amount))
    >)"""
    rw.save(rw.mapreduce.get_map_reduce_form_for_computation(rw.Computation(rw.parse(text))), "form.rw")
    arguments = [sys.executable, "-m", "rewriter", "run", "form.rw", *TABLE, "--arg", "state=1", "--json"]
    assert json.loads(subprocess.run(arguments, capture_output=True, check=True).stdout) == [1.0, 23.0]


def test_a_tff_file_is_a_program(command, shared):
    path = min((shared / "tff_cases").rglob("*.pb*"))
    assert str(rw.load_tff(path)) in command("compile", str(path)).out


def test_no_optimize(command):
    Path("six.txt").write_text("(x:int32 -> add(x,multiply(2,3)))")
    assert command("compile", "six.txt").out.count("multiply") == 1
    assert command("compile", "six.txt", "--no-optimize").out.count("multiply") == 2
    assert command("run", "six.txt", "--no-optimize", "--arg", "x=1").out == "7\n"


def test_a_users_rules_reach_the_compiler(command):
    Path("wrong.egg").write_text(WRONG_RULE)
    Path("sum.txt").write_text("(x:<a=int32,b=int32> -> add(x.a,x.b))")
    arguments = ["run", "sum.txt", "--arg", "a=2", "--arg", "b=2"]
    assert (command(*arguments).out, command(*arguments, "--rules", "wrong.egg").out) == ("4\n", "2\n")


def test_explain_writes_its_page(command):
    assert "bytes up per client" in command("explain", "programs.py:scaled", "--html", "plan.html").out
    assert Path("plan.html").read_text("utf-8").count("<svg") == 2


def test_export_writes_a_folder(command):
    Path("double.txt").write_text("(x:float32 -> add(x,x))")
    command("export", "double.txt", "--onnx", "out")
    assert sorted(path.name for path in Path("out").iterdir()) == ["manifest.json", "section.onnx"]
    assert "new or empty" in command("export", "double.txt", "--onnx", "out", status=1).err


def test_dask_runs_the_clients_in_other_processes(command):
    Path("where.py").write_text(WHERE)
    arguments = [sys.executable, "-m", "rewriter", "run", "where.py", *TABLE, "--json", "--dask"]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True, timeout=120)
    assert json.loads(done.stdout) == {"007": [5.0, True], "7": [18.0, True]}


def test_prove_and_rules_pass_on_their_files_and_status(command):
    Path("wrong.egg").write_text(WRONG_RULE)
    assert "counterexample" in command("prove", "wrong.egg", status=1).out
    assert "drop-addend: refuted" in command("rules", "--rules", "wrong.egg").out


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"rewriter {rw.__version__}\n"


@pytest.mark.parametrize("arguments", [["prove"], ["rules"], ["run", *SCALED, "--dask"]])
def test_a_missing_extra_says_what_to_install(command, monkeypatch, arguments):
    monkeypatch.setattr(extras, "installed", lambda module: module not in ("z3", "distributed"))
    assert "pip install" in command(*arguments, status=1).err


BAD_FILES = {
    "raises.py": b"x = 1\ny = {}['key']\n",
    "syntax.py": b"def f(:\n",
    "exits.py": b"import sys\nsys.exit(0)\n",
    "branches.py": b"import rewriter as rw\n@rw.local_computation(int)\ndef f(x):\n    return 1 if x > 0 else 2\n",
    "untyped.py": b"import rewriter as rw\nf = rw.local_computation(lambda x: x)\n",
    "typo.txt": b"(x:int32 ->\n  add(x,y))",
    "binary": bytes(range(256)),
    "cut.rw": b"\x89rewriter",
    "bad.csv": b"user,amount\na,1\nb,lots\n",
    "bad.egg": b"\n(rewrite",
}
ERRORS = {
    "absent.py: No such file": ["compile", "absent.py:f"],
    "programs.py defines no nope. Its computations: scaled, largest, count, same": ["compile", "programs.py:nope"],
    "say which computation": ["compile", "programs.py"],
    "plain in programs.py is a function, not a computation; put it under": ["compile", "programs.py:plain"],
    "f in untyped.py has no types": ["compile", "untyped.py:f"],
    "write values as in 0.5": ["run", "programs.py:scaled", "--arg", "rate = .5"],
    "KeyError: 'key'\n  File \"raises.py\", line 2": ["compile", "raises.py:f"],
    "(syntax.py, line 1)": ["compile", "syntax.py:f"],
    "exits.py exits (0) while it is read": ["compile", "exits.py:f"],
    'branches.py", line 4': ["compile", "branches.py:f"],
    "typo.txt: line 2, column 9: y is not bound": ["compile", "typo.txt"],
    "binary is not a program": ["compile", "binary"],
    "cannot load cut.rw: it is damaged": ["explain", "cut.rw"],
    "bad.egg": ["compile", "programs.py:count", "--rules", "bad.egg"],
    "no/plan.html: No such file": ["explain", "programs.py:count", "--html", "no/plan.html"],
    "scaled needs rate, of type float32@SERVER: give --arg rate=JSON": ["run", "programs.py:scaled", *TABLE],
    "give --data TABLE --client-column COLUMN, or --arg amount=JSON": ["run", "programs.py:largest"],
    "--data and --client-column go together": ["run", "programs.py:largest", "--data", "table.csv"],
    "--data has nothing to bind to": ["run", "programs.py:count", *TABLE],
    "num_clients": ["run", "programs.py:count"],
    "the parameters of scaled are: rate (float32@SERVER), amount": ["run", *SCALED, "--arg", "speed=1"],
    "--arg rate is given twice": ["run", *SCALED, "--arg", "rate=1"],
    "--arg rate: 'fast' is not JSON": ["run", *SCALED[:-1], "rate=fast"],
    "argument 'rate': wanted float32": ["run", *SCALED[:-1], "rate=[1,2]"],
    "bad.csv: row 3, column 'amount': 'lots' is not a number": ["run", *SCALED, "--data", "bad.csv"],
    "there is no column 'users'": ["run", *SCALED, "--client-column", "users"],
}


@pytest.mark.parametrize("message", ERRORS)
def test_errors_name_their_cause_with_no_traceback(command, message):
    for name, content in BAD_FILES.items():
        Path(name).write_bytes(content)
    out, err = command(*ERRORS[message], status=1)
    assert message in err.partition("rewriter: error: ")[2]
    assert not out
    assert "Traceback" not in err
    assert err.count('File "') == (ERRORS[message][1] in ("raises.py:f", "branches.py:f"))
    assert str(Path(rw.__file__).parent) not in err


def test_a_traceback_can_be_asked_for(command):
    with pytest.raises(FileNotFoundError):
        command("compile", "absent", "--traceback")
