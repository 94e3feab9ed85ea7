# In this folder: python3 simulate.py && covey run variants.yaml
strict: true
params: {ref: genome.fa, seed_length: 19, least_quality: 20}
tasks:
  index:
    run: bwa index {ref} && samtools faidx {ref}
    inputs: ["{ref}"]
    outputs: ["{ref}.amb", "{ref}.ann", "{ref}.bwt", "{ref}.pac", "{ref}.sa", "{ref}.fai"]
  align:
    table: samples.csv
    run: >
      bwa mem -t {cores} -K 10000000 -k {seed_length} -R '@RG\tID:{sample}.{lane}\tSM:{sample}' {ref} {fq1} {fq2}
      | samtools sort -o {outputs}
    cores: 2
    inputs: ["{ref}.bwt", "{fq1}", "{fq2}"]
    temporary: ["lanes/{sample}.{lane}.bam"]
  merge:
    gather: {from: align, by: sample}
    run: samtools merge -f {outputs} {inputs}
    outputs: ["bam/{sample}.bam"]
  call:
    gather: merge
    run: bcftools mpileup -f {ref} {inputs} | bcftools call -mv -o {outputs}
    inputs: ["{ref}.fai"]
    outputs: [calls.vcf]
  genotypes:
    run: python3 {inputs} {least_quality} > {outputs}
    inputs: [genotypes.py, calls.vcf]
    outputs: [genotypes.tsv]
