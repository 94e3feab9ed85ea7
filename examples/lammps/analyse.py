"""Gather the energies per atom from a folder of LAMMPS logs into energies.csv, and print their means."""

import csv
import re
import sys
from pathlib import Path
from statistics import mean

folder = Path(sys.argv[1])
rows = []
for log in sorted(folder.glob("*.log")):
    text = log.read_text()
    temp, seed, potential, total = re.search(r"^result: (.*)", text, re.MULTILINE)[1].split()
    ranks = re.search(r"Loop time of \S+ on (\d+) procs", text)[1]
    rows.append({"temp": temp, "seed": seed, "ranks": ranks, "potential": potential, "total": total})

with open(folder / "energies.csv", "w", newline="") as file:
    writer = csv.DictWriter(file, rows[0])
    writer.writeheader()
    writer.writerows(rows)

for temp in sorted({row["temp"] for row in rows}, key=float):
    energies = [float(row["potential"]) for row in rows if row["temp"] == temp]
    print(f"T = {temp}: potential energy {mean(energies):.4f} per atom, over {len(energies)} seeds")
