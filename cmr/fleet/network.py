"""Whether instances in a subnet could reach AWS and PyPI, going by its route table."""

from collections.abc import Sequence
from ipaddress import ip_network
from typing import Any, NamedTuple

from cmr.errors import AccessError, UsageError
from cmr.fleet.account import Account, filters
from cmr.fleet.records import upgrade_advice

Subnet = dict[str, Any]
Route = dict[str, Any]

_NEEDED_ENDPOINTS = ("s3", "dynamodb", "sqs")
_REMEDY = (
    "Give it a route to an internet, NAT or transit gateway, or name another subnet with --subnet."
)


class Egress(NamedTuple):
    subnets: list[Subnet]
    """Those that may have a way out."""
    public_address: bool
    """Whether instances must ask for one, since some subnet needs it and gives none."""
    warnings: list[str]


def egress(account: Account, subnets: Sequence[Subnet], *, named: bool) -> Egress:
    """Raises if there is no way out of a subnet that the user `named`, or of any default one."""
    in_vpc = filters(vpc_id=[subnets[0]["VpcId"]])
    try:
        tables = account.find("ec2:DescribeRouteTables", "RouteTables", Filters=in_vpc)
        routes = {s["SubnetId"]: _routes_of(s["SubnetId"], tables) for s in subnets}
        closed = [name for name, found in routes.items() if found == []]
        lacking = _lacking_endpoints(account, in_vpc) if closed else []
    except AccessError as error:
        unchecked = (
            f"The subnets' routes were not checked. {error} {upgrade_advice(account.workspace)}"
        )
        return Egress(list(subnets), False, [unchecked])
    dead = closed if lacking else []
    if dead and (named or len(dead) == len(subnets)):
        raise UsageError(
            f"Instances in {', '.join(dead)} could not reach AWS or PyPI: no IPv4 route leaves "
            f"{subnets[0]['VpcId']}, which has no endpoint for {', '.join(lacking)}. {_REMEDY}"
        )
    usable = [subnet for subnet in subnets if subnet["SubnetId"] not in dead]
    public = [s for s in usable if any(map(_to_internet_gateway, routes[s["SubnetId"]] or ()))]
    return Egress(
        usable,
        any(not subnet.get("MapPublicIpOnLaunch") for subnet in public),
        [warning for s in usable if (warning := _route_warning(s, routes[s["SubnetId"]]))],
    )


def _routes_of(subnet: str, tables: list[dict[str, Any]]) -> list[Route] | None:
    """Those that lead to another network. `None` if its table is not shown, as in a shared VPC."""
    own = [t for t in tables if any(a.get("SubnetId") == subnet for a in t["Associations"])]
    main = [t for t in tables if any(a.get("Main") for a in t["Associations"])]
    if not (own or main):
        return None
    return [route for route in (own or main)[0]["Routes"] if _leaves_the_vpc(route)]


def _leaves_the_vpc(route: Route) -> bool:
    gateway = route.get("GatewayId") or ""
    if route.get("State") == "blackhole" or gateway == "local":  # Its target has been deleted.
        return False
    if route.get("DestinationIpv6CidrBlock"):  # Workers use IPv4, unless a NAT gateway translates.
        return bool(route.get("NatGatewayId"))
    # A gateway endpoint leads to one service. A firewall's endpoint has a range of addresses.
    return not (gateway.startswith("vpce-") and route.get("DestinationPrefixListId"))


def _to_internet_gateway(route: Route) -> bool:
    return (route.get("GatewayId") or "").startswith("igw-")


def _is_default(route: Route) -> bool:
    """A default route may be written as two halves."""
    destination = route.get("DestinationCidrBlock")
    return destination is not None and ip_network(destination).prefixlen <= 1


def _route_warning(subnet: Subnet, routes: list[Route] | None) -> str | None:
    """Only a warning, since a proxy, a mirror or an exclusion that we cannot see may serve."""
    name = subnet["SubnetId"]
    if routes is None:
        return f"The route table of {name} is hidden, so its routes were not checked."
    if not (default := list(filter(_is_default, routes))):
        return (
            f"{name} has no default route. Its instances will fail to boot unless endpoints or a "
            "transparent proxy lead to S3, SQS, DynamoDB, Auto Scaling and PyPI."
        )
    blocking = subnet.get("BlockPublicAccessStates", {}).get("InternetGatewayBlockMode", "off")
    if blocking != "off" and all(map(_to_internet_gateway, default)):
        return f"VPC Block Public Access ({blocking}) may cut {name} off from its internet gateway."
    return None


def _lacking_endpoints(account: Account, in_vpc: list[dict[str, Any]]) -> list[str]:
    names = account.find("ec2:DescribeVpcEndpoints", "VpcEndpoints[].ServiceName", Filters=in_vpc)
    present = {name.rpartition(".")[2] for name in names}
    return [service for service in _NEEDED_ENDPOINTS if service not in present]
