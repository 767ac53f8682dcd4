"""The gridbatch command: stored tables."""

import json
from typing import Annotated, Any

import typer

import gridbatch_ops as gb
from cmr.cli.app import Json, LocalStack, WorkspaceOption, launch, new_app
from cmr.terminal import echo

app = new_app("Look after a workspace's stored tables.")
Name = Annotated[str, typer.Argument(metavar="TABLE")]


@app.command()
def tables(
    as_json: Json = False, workspace: WorkspaceOption = None, localstack: LocalStack = False
) -> None:
    """List the stored tables."""
    found = gb.tables()
    echo(
        json.dumps(list(map(_facts, found)), indent=2)
        if as_json
        else "\n".join(map(_summary, found))
    )


@app.command()
def show(
    name: Name,
    rows: Annotated[int, typer.Option(min=0, help="How many rows to print.")] = 5,
    files: Annotated[bool, typer.Option("--files", help="Print only its Parquet files.")] = False,
    as_json: Json = False,
    workspace: WorkspaceOption = None,
    localstack: LocalStack = False,
) -> None:
    """Show a table's schema, index and first rows. It needs no worker."""
    table = gb.table(name)
    if files:
        echo("\n".join(table.files))
    elif as_json:
        echo(json.dumps(_facts(table) | {"files": table.files}, indent=2))
    else:
        echo(_summary(table))
        for column, dtype in _facts(table)["schema"].items():
            echo(f"  {column}: {dtype}")
        if rows and table.files:
            echo(table.preview(rows))


@app.command()
def history(name: Name, workspace: WorkspaceOption = None, localstack: LocalStack = False) -> None:
    """List the versions of a table that can still be read."""
    for version, created, operation, rows, files, _ in gb.table(name).history().iter_rows():
        size = f"{rows:,} rows in {files:,} files"
        echo(f"{version}  {created:%Y-%m-%d %H:%M:%S} UTC  {operation or 'change':8}{size}")


@app.command()
def compact(name: Name, workspace: WorkspaceOption = None, localstack: LocalStack = False) -> None:
    """Merge a table's small files. `cmr gc` later removes the old ones."""
    table = gb.table(name)
    before = len(table.files)
    table.compact()
    echo(f"{name}: {before:,} files, now {len(table.files):,}")


@app.command()
def drop(name: Name, workspace: WorkspaceOption = None, localstack: LocalStack = False) -> None:
    """Remove a table and its files."""
    gb.drop_table(name)


def _facts(table: gb.StoredTable) -> dict[str, Any]:
    manifest = table.snapshot.manifest
    index = manifest.index
    return {
        "name": table.name,
        "version": table.version,
        "rows": manifest.rows,
        "bytes": manifest.size,
        "schema": {name: str(dtype) for name, dtype in manifest.polars_schema.items()},
        "index": index and {"columns": index.columns, "chunks": index.chunks},
    }


def _summary(table: gb.StoredTable) -> str:
    facts, index = _facts(table), table.snapshot.manifest.index
    count = table.snapshot.manifest.file_count
    size = f"{facts['rows']:,} rows, {facts['bytes']:,} bytes in {count:,} files"
    return f"{table.name}  version {table.version}, {size}" + (
        f", indexed by {index}" if index else ""
    )


def main() -> None:
    launch(app)
