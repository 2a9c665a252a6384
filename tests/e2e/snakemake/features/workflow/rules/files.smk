def pieces(wildcards):
    folder = checkpoints.split.get().output[0]
    return expand("upper/{piece}", piece=sorted(name for name in os.listdir(folder) if not name.startswith(".")))


rule files:
    input:
        "out/joined.txt",
        "out/piped.txt",
        "out/grouped.txt",
        "out/locked",
        "out/shadowed.txt",
        "out/touched",
        "out/link.txt",


checkpoint split:
    input:
        "data.txt",
    output:
        directory("pieces"),
    shell:
        "mkdir {output} && split -l 2 {input} {output}/"


rule upper:
    input:
        "pieces/{piece}",
    output:
        temp("upper/{piece}"),
    shell:
        "tr a-z A-Z < {input} > {output}"


rule join:
    input:
        pieces,
    output:
        protected("out/joined.txt"),
        temp("out/never_read.txt"),
    shell:
        "cat {input} | tee {output}; echo done > /dev/stdout"


rule fill_pipe:
    input:
        "data.txt",
    output:
        pipe("between.pipe"),
    shell:
        "tac {input} > {output}"


rule drain_pipe:
    input:
        "between.pipe",
    output:
        "out/piped.txt",
    shell:
        "cat {input} > {output}"


rule first_of_group:
    output:
        temp("inside_group.txt"),
    group:
        "pair"
    shell:
        "echo first > {output}"


rule second_of_group:
    input:
        "inside_group.txt",
    output:
        "out/grouped.txt",
    group:
        "pair"
    shell:
        "sed s/first/second/ {input} > {output}"


rule locked:
    output:
        protected(directory("out/locked")),
        touch("out/touched"),
    shell:
        "mkdir -p {output[0]}/deep && echo kept > {output[0]}/deep/file"


rule shadowed:
    input:
        "data.txt",
    output:
        "out/shadowed.txt",
    shadow:
        "minimal"
    shell:
        "sort {input} > scratch && uniq scratch > {output}"


rule link:
    input:
        "out/grouped.txt",
    output:
        "out/link.txt",
    shell:
        "ln -s grouped.txt {output}"
