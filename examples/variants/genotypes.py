"""Print each sample's genotype at every site of a VCF file that has at least a given quality."""

import sys

FIELDS = ["GT"]

path, least_quality = sys.argv[1], float(sys.argv[2])
with open(path) as file:
    for line in file:
        cells = line.rstrip("\n").split("\t")
        if cells[0] == "#CHROM":
            print("position", "from", "to", "quality", *cells[9:], sep="\t")
        elif not line.startswith("#") and float(cells[5]) >= least_quality:
            samples = [dict(zip(cells[8].split(":"), cell.split(":"), strict=True)) for cell in cells[9:]]
            genotypes = [":".join(sample[field] for field in FIELDS) for sample in samples]
            print(cells[1], cells[3], cells[4], cells[5], *genotypes, sep="\t")
