"""The functions that print Markdown tables."""


def print_table(headings, rows):
    for row in (headings, ["---"] * len(headings), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)


def print_targets(target_rows):
    print_table(["Target", "Measured", "Met"], target_rows)
