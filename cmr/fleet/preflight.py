"""Whether a fleet's workers could install a job's packages, asked before anything is billed."""

from datetime import date

from cmr.errors import UsageError
from cmr.fleet.dependencies import ec2_platform, is_on_an_index, lambda_platform, resolving
from cmr.fleet.placement import Placement
from cmr.protocol.records import Recipe
from cmr.shipping.building import Installer

# The last day to create a function. AWS often postpones these, so a launch asks Lambda itself.
_RUNTIME_CREATE_DEADLINES = {
    "3.11": date(2027, 7, 29),
    "3.12": date(2028, 11, 30),
    "3.13": date(2029, 7, 31),
    "3.14": date(2029, 7, 31),
}
_checked_recipes: dict[tuple[str, str, bool], Recipe] = {}  # Each job of a script asks again.


def check_for_ec2(installer: Installer, where: Placement) -> Recipe:
    """Refuse a job that instances would decline. Gives the recipe of their supervisor.

    The job's own will not do for that, since the submitter may have a boto3 that aioboto3 forbids.
    """
    recipe, has_compilers = installer.recipe, bool(where.has.gpus)  # As the image for GPUs does.
    if (key := (recipe.digest, where.architecture, has_compilers)) not in _checked_recipes:
        with resolving(installer, ec2_platform(where.architecture)) as resolver:
            sources = resolver.task_pins().sources
            if not has_compilers:
                resolver.build(sources, resolver.uv.folder / "built")
            pins = tuple(filter(is_on_an_index, resolver.supervisor_pins()))
        _checked_recipes[key] = Recipe(
            python=recipe.python, wheels=recipe.wheels[:1], preferences=pins
        )
    return _checked_recipes[key]


def examine_packages(installer: Installer, where: Placement | None, today: date) -> str:
    """For `cmr doctor`: on those instances, or with `None` on Lambda."""
    if where:
        check_for_ec2(installer, where)
        return f"they can be installed on {ec2_platform(where.architecture).name}"
    python = installer.recipe.python
    if (last := _RUNTIME_CREATE_DEADLINES.get(python)) and today > last:
        raise UsageError(
            f"AWS planned to stop making functions for Python {python} on {last}. "
            "Run your scripts with a later Python, or use --ec2."
        )
    with resolving(installer, platform := lambda_platform(python)) as resolver:
        resolver.build(resolver.task_pins_preferring_wheels().sources, resolver.uv.folder / "built")
        resolver.supervisor_pins()
    runtime = f"AWS plans to offer until {last}" if last else "only a launch can show to exist"
    return f"they can be installed on {platform.name}, which {runtime}"
