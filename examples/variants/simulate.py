"""Write a small random genome, and paired reads for each row of samples.csv that has none yet.

Each sample differs from the genome at a few places, which follow from its name. `variants_of` gives them.
"""

import csv
from pathlib import Path
from random import Random

LENGTH = 10_000
READ = 100
FRAGMENT = 300
PAIRS = 750  # A lane covers the genome 15 times.
ERROR_RATE = 0.005
GENOME = "".join(Random("genome").choices("ACGT", k=LENGTH))


def variants_of(sample):
    """Return the base that a sample has at each position, counted from 1, where it differs from the genome."""
    random = Random(sample)
    positions = random.sample(range(500, LENGTH - 500, 50), 8)
    return {position: "ACGT".replace(GENOME[position - 1], "")[position % 3] for position in positions}


def write_lane(sample, paths, seed):
    random = Random(seed)
    variants = variants_of(sample)
    genome = "".join(variants.get(position, base) for position, base in enumerate(GENOME, 1))
    records = [], []
    for number in range(PAIRS):
        start = random.randrange(LENGTH - FRAGMENT)
        fragment = genome[start : start + FRAGMENT - random.randrange(50)]
        other_strand = fragment[::-1].translate(str.maketrans("ACGT", "TGCA"))
        for strand, found in zip((fragment, other_strand), records, strict=True):
            read = "".join(random.choice("ACGT") if random.random() < ERROR_RATE else base for base in strand[:READ])
            found.append(f"@{seed}.{number}\n{read}\n+\n{'I' * READ}\n")
    for path, found in zip(paths, records, strict=True):
        path.parent.mkdir(exist_ok=True)
        path.write_text("".join(found))


def main(folder=Path()):
    if not (folder / "genome.fa").exists():
        (folder / "genome.fa").write_text(f">chromosome\n{GENOME}\n")
    for row in csv.DictReader((folder / "samples.csv").read_text().splitlines()):
        if not (folder / row["fq1"]).exists():
            write_lane(row["sample"], [folder / row["fq1"], folder / row["fq2"]], f"{row['sample']}.{row['lane']}")


if __name__ == "__main__":
    main()
