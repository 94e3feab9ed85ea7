"""Edit the pipeline in examples/variants at random, and compare each incremental result with a fresh one.

After each edit, covey runs in the same folder as before. Its result must equal that of covey in a new folder, and that
of Snakemake in a new folder, and a further plan must have nothing to run. Snakemake also runs incrementally, for
comparison. This needs bwa, samtools and bcftools, and `pip install snakemake` unless `--snakemake ""` is given.
"""

import argparse
import json
import re
import runpy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from random import Random

EXAMPLE = Path(__file__).parents[1] / "examples/variants"
SOURCES = ("variants.yaml", "Snakefile", "samples.csv", "genotypes.py")
SIMULATE = runpy.run_path(str(EXAMPLE / "simulate.py"))
SAMPLES = ("ash", "elm", "oak", "fir", "yew", "box")


class Pipeline:
    """The example's sources in one folder, and the params that it is run with."""

    def __init__(self, folder, settings):
        self.folder = folder
        self.settings = settings

    @classmethod
    def copy_of(cls, source, folder, settings):
        """Return a pipeline in a new folder, with the sources and raw inputs of another."""
        folder.mkdir()
        for name in SOURCES:
            shutil.copy(source / name, folder)
        if (source / "reads").exists():
            shutil.copytree(source / "reads", folder / "reads")
        SIMULATE["main"](folder)
        return cls(folder, settings)

    def _call(self, *words):
        done = subprocess.run(words, cwd=self.folder, capture_output=True, text=True, stdin=subprocess.DEVNULL)
        assert done.returncode == 0, done.stdout + done.stderr
        return done

    def _covey(self, *words):
        flags = [f"--set={name}={value}" for name, value in self.settings.items()]
        return self._call(sys.executable, "-m", "covey", *words, "variants.yaml", "-j", "2", *flags)

    def tasks_to_run(self):
        return json.loads(self._covey("plan", "--json").stdout)["run"]

    def run_covey(self):
        self._covey("run")
        return self.result()

    def run_snakemake(self, program):
        config = [f"{name}={value}" for name, value in self.settings.items()]
        self._call(program, "--cores", "2", *(["--config", *config] if config else []))
        return self.result()

    def result(self):
        """Return the table and the calls, without the header lines in which bcftools notes the date."""
        calls = (self.folder / "calls.vcf").read_text() if (self.folder / "calls.vcf").exists() else None
        return (self.folder / "genotypes.tsv").read_text(), calls and re.sub(r"(?m)^##.*\n", "", calls)

    def rows(self):
        return [tuple(line.split(",")[:2]) for line in (self.folder / "samples.csv").read_text().splitlines()[1:]]

    def write_rows(self, rows):
        lines = [f"{sample},{lane},reads/{sample}.{lane}.R1.fq,reads/{sample}.{lane}.R2.fq\n" for sample, lane in rows]
        (self.folder / "samples.csv").write_text("".join(["sample,lane,fq1,fq2\n", *lines]))
        SIMULATE["main"](self.folder)


# Each edit returns what it has done, or None if it cannot be made now.


def add_sample(pipeline, random):
    if unused := [sample for sample in SAMPLES if sample not in dict(pipeline.rows())]:
        sample = random.choice(unused)
        pipeline.write_rows([*pipeline.rows(), (sample, "1")])
        return f"add the sample {sample}"


def drop_sample(pipeline, random):
    if len(dict(pipeline.rows())) > 1:
        sample = random.choice(list(dict(pipeline.rows())))
        pipeline.write_rows([row for row in pipeline.rows() if row[0] != sample])
        return f"drop the sample {sample}"


def add_lane(pipeline, random):
    rows = pipeline.rows()
    sample, _ = random.choice(rows)
    lane = next(str(lane) for lane in range(1, len(rows) + 2) if (sample, str(lane)) not in rows)
    pipeline.write_rows([*rows, (sample, lane)])
    return f"add lane {lane} of {sample}"


def drop_lane(pipeline, random):
    rows = pipeline.rows()
    if spare := [row for row in rows if sum(other[0] == row[0] for other in rows) > 1]:
        sample, lane = random.choice(spare)
        pipeline.write_rows([row for row in rows if row != (sample, lane)])
        return f"drop lane {lane} of {sample}"


def replace_reads(pipeline, random):
    sample, lane = random.choice(pipeline.rows())
    paths = [pipeline.folder / f"reads/{sample}.{lane}.R{end}.fq" for end in (1, 2)]
    SIMULATE["write_lane"](sample, paths, random.getrandbits(32))
    return f"replace the reads of lane {lane} of {sample}"


def set_seed_length(pipeline, random):
    value = random.choice([value for value in (15, 60, 75, 90) if value != pipeline.settings.get("seed_length")])
    pipeline.settings["seed_length"] = value
    return f"set seed_length to {value}"


def set_least_quality(pipeline, random):
    pipeline.settings["least_quality"] = random.randrange(200, 240)
    return f"set least_quality to {pipeline.settings['least_quality']}"


def edit_script(pipeline, random):
    script = pipeline.folder / "genotypes.py"
    short, long = 'FIELDS = ["GT"]', 'FIELDS = ["GT", "PL"]'
    text = script.read_text()
    script.write_text(text.replace(short, long) if short in text else text.replace(long, short))
    return "edit genotypes.py"


def delete_output(pipeline, random):
    name = random.choice([f"bam/{random.choice(pipeline.rows())[0]}.bam", "calls.vcf", "genome.fa.bwt"])
    (pipeline.folder / name).unlink(missing_ok=True)
    return f"delete {name}"


EDITS = [
    *(add_sample, drop_sample, add_lane, drop_lane, replace_reads),
    *(set_seed_length, set_least_quality, edit_script, delete_output, delete_output),
]


def trial(root, edits, seed, snakemake):
    """Yield, for each edit: what it was, how many tasks covey ran, and whether Snakemake's own update was right."""
    ours = Pipeline.copy_of(EXAMPLE, root / "covey", {})
    ours.run_covey()
    theirs = Pipeline.copy_of(EXAMPLE, root / "snakemake", {})
    if snakemake:
        theirs.run_snakemake(snakemake)
    for number, edit in enumerate(edits):
        what = edit(ours, Random(f"{seed}.{number}"))
        if not what:
            continue
        task_count = ours.tasks_to_run()
        result = ours.run_covey()
        assert ours.tasks_to_run() == 0, f"after the edit to {what}, a second run would have work to do"
        fresh = Pipeline.copy_of(ours.folder, root / f"fresh-{number}", ours.settings)
        assert result == fresh.run_covey(), f"after the edit to {what}, the result differs from a fresh one"
        if not snakemake:
            yield what, task_count, None
            continue
        fresh = Pipeline.copy_of(ours.folder, root / f"fresh-snakemake-{number}", ours.settings)
        assert result == fresh.run_snakemake(snakemake), f"after the edit to {what}, Snakemake's result differs"
        edit(theirs, Random(f"{seed}.{number}"))
        yield what, task_count, theirs.run_snakemake(snakemake)[0] == result[0]


def size_of(name):
    lines = [line for line in (EXAMPLE / name).read_text().splitlines() if line.strip() and not line.startswith("#")]
    return f"{name}: {len(lines)} lines, {sum(len(line.strip()) for line in lines):,} characters"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--snakemake", default="snakemake", help="its program, or nothing to leave it out")
    args = parser.parse_args()
    print(size_of("variants.yaml"), size_of("Snakefile"), sep="\n")
    print("| Edit | Tasks that covey ran | Equal to fresh runs | Snakemake's incremental table is equal |")
    print("| --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as root:
        edits = Random(args.seed).sample(EDITS, len(EDITS))
        for what, task_count, is_equal in trial(Path(root), edits, args.seed, args.snakemake):
            print(
                f"| {what} | {task_count} | yes | {'' if is_equal is None else 'yes' if is_equal else 'no'} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
