"""Answers sinfo: lists the run's nodes. They form one partition, and a job may call that by any name."""

import time

from covey.sites.spec_parsing.host_lists import expand
from covey.slurm_compat.cluster import PARTITION
from covey.slurm_compat.jobs.node_fields import NodeFields, NodeUse, list_nodes
from covey.slurm_compat.parsing import values
from covey.slurm_compat.parsing.grammar import Grammar, from_command_line, option_variables
from covey.slurm_compat.parsing.listing_formats import FieldTable, value_of
from covey.slurm_compat.request import Request
from covey.slurm_compat.services import Services

_GRAMMAR = Grammar(
    honoured="h,noheader o,format= O,Format= N,Node l,long s,summarize p,partition= n,nodes= t,states= a,all e,exact",
    noted="v,verbose M,cluster,clusters= local federation hide noconvert r,responding S,sort=",
    refused="i,iterate= json yaml T,reservation R,list-reasons d,dead",
)
_VARIABLES = option_variables("SINFO_", "format partition")
_FORMATS = {  # by whether --Node and --long are given
    (False, False): "%9P %.5a %.10l %.6D %.6t %N",
    (False, True): "%9P %.5a %.10l %.10s %.4r %.8h %.10g %.6D %.11T %N",
    (True, False): "%8N  %.6D %9P %6t",
    (True, True): "%8N  %.6D %.9P %.11T %4c %.8z %.6m %.8d %.6w %.8f %20E",
}
_SUMMARY_FORMAT = "%9P %.5a %.10l %.16F %N"
_FIELDS = FieldTable(
    """
    P,Partition=PARTITION=.marked_partition R,PartitionName=PARTITION=.partition N,NodeList=NODELIST=.node_list
    n,NodeHost=HOSTNAMES=.host o,NodeAddr=NODE_ADDR=.host D,Nodes=NODES=.count A,NodeAI=NODES(A/I)=.busy_and_idle
    F,NodeAIOT=NODES(A/I/O/T)=.node_states C,CPUsState=CPUS(A/I/O/T)=.cpu_states t,StateCompact=STATE=.state_code
    T,StateLong,StateComplete=STATE=.state c,CPUs=CPUS=.cpus Y,Cores=CORES=.cpus z,SocketCoreThread=S:C:T=.topology
    m,Memory=MEMORY=.memory e,FreeMem=FREE_MEM=.free_memory AllocMem=ALLOCMEM=.used_memory G,Gres=GRES=.gres
    GresUsed=GRES_USED=.used_gres X,Sockets=SOCKETS=1 Z,Threads=THREADS=1 a,Available=AVAIL=up l,Time=TIMELIMIT=infinite
    L,DefaultTime=DEFAULTTIME=n/a s,Size=JOB_SIZE=1-infinite r,Root=ROOT=no h,OverSubscribe,Share=OVERSUBSCRIBE=NO
    g,Groups=GROUPS=all S,AllocNodes=ALLOCNODES=all d,Disk=TMP_DISK=0 w,Weight=WEIGHT=1 E,Reason=REASON=none
    f,Features=AVAIL_FEATURES=(null) b,features_act=ACTIVE_FEATURES=(null) p,PriorityTier=PRIO_TIER=1
    I,PriorityJobFactor=PRIO_JOB_FACTOR=1 M,PreemptMode=PREEMPT_MODE=OFF B,MaxCPUsPerNode=MAX_CPUS_PER_NODE=UNLIMITED
    O,CPUsLoad=CPU_LOAD=N/A H,TimeStamp=TIMESTAMP=Unknown u,U,User,UserLong=USER=Unknown V,Cluster=CLUSTER=N/A
    v,Version=VERSION=22.05.8 i,Reservation=RESERVATION= Comment=COMMENT=(null) Extra=EXTRA=(null) Port=PORT=0
    """,
    all_letters="abcdefghlmnoprstuvwzABCDEFGHILMNOPRSTUVXYZ",
)
# Nodes share a line if they differ in nothing but these, which sum them up.
_TOTALS = {".node_list", ".count", ".busy_and_idle", ".node_states", ".cpu_states"}


async def perform(request: Request, services: Services) -> int:
    options = _GRAMMAR.read_variables(request.env, _VARIABLES)
    options.overlay(_GRAMMAR.read(from_command_line(request.argv), request.env, intermixed=True)[0])
    default = _SUMMARY_FORMAT if "summarize" in options else _FORMATS["Node" in options, "long" in options]
    layout = _FIELDS.layout(options, default)

    services.jobs.refresh()
    cluster = services.jobs.cluster()
    nodes = list_nodes(services.jobs, cluster)
    if "nodes" in options:
        names = set(expand(options["nodes"]))
        nodes = [node for node in nodes if node.name in names]
    if states := tuple(values.split_list(options.get("states", "").lower())):
        nodes = [node for node in nodes if node.state.startswith(states)]

    alike: dict[object, list[NodeUse]] = {}
    for node in nodes:
        fields = NodeFields([node], PARTITION, cluster)
        key = tuple(value_of(field.source, fields) for field in layout.fields if field.source not in _TOTALS)
        alike.setdefault(node.name if "Node" in options else key, []).append(node)
    groups = list(alike.values()) or ([] if "Node" in options else [[]])

    lines = []
    if "noheader" not in options:
        lines += [time.ctime()] if "long" in options else []
        lines.append(layout.line(field.heading for field in layout.fields))
    for partition in values.split_list(options.get("partition", PARTITION)):
        for group in groups:
            fields = NodeFields(group, partition, cluster)
            lines.append(layout.line(value_of(field.source, fields) for field in layout.fields))
    request.print(*lines)
    return 0
