"""Which command of a shell script is read, and what is sure about it."""

from pathlib import Path

import pytest

PARSER = (
    "import argparse\np = argparse.ArgumentParser()\np.add_argument('--seed')\np.parse_args()\n"
)


@pytest.fixture
def run(read, write):
    write("train.py", PARSER)
    for name in ("eval.py", "prep.py", "src/prep.py"):
        write(name, "")
    return lambda text: read(f"bash {write('run.sh', text)} first")


@pytest.mark.parametrize(
    "text",
    [
        "python train.py --seed 1\npython eval.py --model_name_or_path ./out --output_dir scores",
        "python train.py --seed 1\nexit 0\npython train.py --old",
        "python train.py --seed 1\ndebug() { python train.py --debug; }",
        "function debug {\n python train.py --debug\n}\npython train.py --seed 1",
        "(cd src && python prep.py)\npython train.py --seed 1",
        "cd src; python prep.py; cd -\npython train.py --seed 1",
        "pushd src; popd\npython train.py --seed 1",
        'set -- --seed 1\npython train.py "$@"',
        '[ -n "$1" ] || exit 1\nfor s in 1 2; do python train.py --seed 1; done',
    ],
)
def test_the_training_command_is_found(run, text):
    job = run(text)
    assert (job.script, job.launch.arguments) == (Path("train.py"), ("--seed", "1"))
    assert (job.launch.missing, job.launch.lenient, job.model) == ((), (), ())


def test_a_functions_arguments_are_not_the_scripts(run):
    assert run('go() { python train.py --seed "$1"; }\ngo 1').launch.arguments_are_partial
    after = run('go() { echo "$1"; }\npython train.py --seed "$1"').launch
    assert after.arguments == ("--seed", "first")


def test_a_command_in_a_branch_only_warns(run):
    launch = run("if [ -n $DEBUG ]; then python train.py --old; fi").launch
    assert "imports.arguments" in launch.lenient


@pytest.mark.parametrize(
    ("before", "is_missing"),
    [
        ("cp train.py snap.py", False),
        ("cat > snap.py <<END\nprint(1)\nEND", False),
        ('cd "$(cat where)"', False),
        ("echo snap.py", True),
    ],
)
def test_a_script_that_is_made_first(run, before, is_missing):
    assert bool(run(f"{before}\npython snap.py").launch.missing) == is_missing


def test_a_model_and_data_that_are_fetched_first(run):
    train = "python train.py --model_name_or_path ./ckpt --train_file data/rows.jsonl"
    assert (run(train).model, run(train).data) == (("./ckpt",), ("data/rows.jsonl",))
    job = run(f"hf download acme/model --local-dir ckpt\npython prep.py\n{train}")
    assert (job.model, job.data) == ((), ())
    assert job.launch.unread == ("the launch's model", "the launch's data")


def test_an_environment_that_is_not_here_goes_on_the_verdict_line(run):
    launch = run("source gone/bin/activate\npython train.py").launch
    assert launch.unread == ("the launch's interpreter",)
