"""Each MPI's flags and settings. Ranks start unbound, since they pin themselves."""

from collections.abc import Collection, Mapping

from hvdnb.toolchain.mpi.installation import Mpi

# Inherited, these would make mpiexec or the ranks join an enclosing MPI job, or make mpiexec
# launch through the scheduler.
_ENCLOSING_JOB = ("OMPI_COMM_WORLD_", "OMPI_MCA_ess", "OMPI_MCA_orte_", "PMIX_", "PMI_", "SLURM_")
_SITE_SETTINGS = ("PMIX_MCA_", "PMIX_PREFIX", "PMIX_INSTALL_PREFIX")
# MVAPICH supports threads only when it does not pin. Version 3 renamed its variables.
_UNPINNED = {
    "intelmpi": {"I_MPI_PIN": "0"},
    "mvapich": {"MV2_ENABLE_AFFINITY": "0", "MVP_ENABLE_AFFINITY": "0"},
}


def outside_any_job(environment: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value
        for name, value in environment.items()
        if name.startswith(_SITE_SETTINGS) or not name.startswith(_ENCLOSING_JOB)
    }


def _is_before_5(mpi: Mpi) -> bool:
    return mpi.version.startswith(("3.", "4."))


def _hydra_launcher(mpi: Mpi, method: str) -> list[str]:
    if mpi.flavour == "intelmpi":
        return ["-bootstrap", method]
    return ["-rmk", "user", "-bind-to", "none", "-launcher", method]


def local_command(mpi: Mpi, ranks: int) -> list[str]:
    # Naming the host keeps mpiexec from spreading over a batch job's other hosts.
    if mpi.flavour == "openmpi":
        options = ["--host", f"localhost:{ranks}", "--oversubscribe", "--bind-to", "none"]
    else:
        options = [*_hydra_launcher(mpi, "fork"), "-hosts", "127.0.0.1", "-localhost", "127.0.0.1"]
    return [mpi.mpiexec, *options, "-n", str(ranks)]


def local_settings(mpi: Mpi) -> dict[str, str]:
    """They leave the ranks no transport which would listen on the network."""
    settings = {"NCCL_SOCKET_IFNAME": "=lo"}
    if mpi.flavour == "openmpi":
        transport = "vader" if _is_before_5(mpi) else "sm"
        settings |= {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": f"self,{transport}"}
        return settings | {"OMPI_MCA_osc": "^ucx"}
    settings |= {"UCX_TLS": "self,sm", "FI_TCP_IFACE": "lo", "FI_SOCKETS_IFACE": "lo"}
    if mpi.flavour == "intelmpi":
        settings["I_MPI_FABRICS"] = "shm"
    return settings | _UNPINNED.get(mpi.flavour, {})


def network_command(mpi: Mpi, ranks: Mapping[str, int], shell: str, address: str) -> list[str]:
    """`ranks` are by host name, `shell` stands in for ssh, and `address` is the first host's."""
    hosts = ",".join(f"{host}:{count}" for host, count in ranks.items())
    if mpi.flavour == "openmpi":
        flag, plm, layer = (
            ("--mca", "rsh", "orte") if _is_before_5(mpi) else ("--prtemca", "ssh", "prte")
        )
        parameters = {
            "plm": plm,
            f"plm_{plm}_agent": shell,
            f"plm_{plm}_no_tree_spawn": "1",
            f"plm_{plm}_num_concurrent": str(len(ranks)),
            f"{layer}_keep_fqdn_hostnames": "1",
        }
        options = ["--host", hosts, "--map-by", "slot", "--bind-to", "none"]
        options += ["--leave-session-attached"]
        options += [word for name, value in parameters.items() for word in (flag, name, value)]
    else:
        options = _hydra_launcher(mpi, "ssh")
        options += [f"{options[-2]}-exec", shell]
        if mpi.flavour == "intelmpi":  # It ignores a count after a name, but follows repeats.
            hosts = ",".join(host for host, count in ranks.items() for _ in range(count))
            options += ["-ppn", "1"]
        # By default the first host's environment, with its GPU mask, would replace the others'.
        options += ["-genvnone", "-hosts", hosts, "-localhost", address]
    return [mpi.mpiexec, *options, "-n", str(sum(ranks.values()))]


def network_settings(
    mpi: Mpi, interface: str, networks: str, has_fabric: bool, parameters: Collection[str]
) -> dict[str, str]:
    """For one host. Open MPI passes the first host's settings on, so it gets all `networks`.

    `parameters` are those of Open MPI that are already set on any host.
    """
    settings = {"NCCL_SOCKET_IFNAME": f"={interface}"}
    settings |= {"FI_TCP_IFACE": interface, "FI_SOCKETS_IFACE": interface}
    if not has_fabric:  # UCX would try every interface, and naming one rules out InfiniBand.
        settings["UCX_NET_DEVICES"] = interface
    if mpi.flavour == "openmpi":
        if not has_fabric:
            # A thread that yields hardly runs beside the backward pass, and TCP needs it to.
            settings["OMPI_MCA_threads_pthreads_yield_strategy"] = "nanosleep"
        # Given both an include and an exclude, Open MPI drops TCP altogether.
        if "btl_tcp_if_exclude" not in parameters:
            settings["OMPI_MCA_btl_tcp_if_include"] = networks
        if not {"oob_tcp_if_exclude", "prte_if_exclude"} & set(parameters):
            daemons = "OMPI_MCA_oob_tcp" if _is_before_5(mpi) else "PRTE_MCA_prte"
            settings[f"{daemons}_if_include"] = networks
        return settings
    if mpi.flavour == "intelmpi":
        # Past 16 hosts its daemons would start each other, and only the first host has the relay.
        settings |= {"I_MPI_HYDRA_BRANCH_COUNT": "0", "I_MPI_HYDRA_IFACE": interface}
    settings["MPIR_CVAR_NEMESIS_TCP_NETWORK_IFACE"] = interface
    return settings | _UNPINNED.get(mpi.flavour, {})


def port_settings(mpi: Mpi, first: int, last: int, for_launcher: range) -> dict[str, str]:
    """For MPI's launcher, and for each library that may carry its messages over TCP.

    Open MPI's launcher listens on every port that it may use, so it gets only a few.
    """
    settings = {
        "UCX_TCP_PORT_RANGE": f"{first}-{last}",
        "FI_TCP_PORT_LOW_RANGE": str(first),
        "FI_TCP_PORT_HIGH_RANGE": str(last),
    }
    if mpi.flavour == "intelmpi":
        settings["I_MPI_PORT_RANGE"] = f"{first}:{last}"
    if mpi.flavour != "openmpi":
        return settings | {"MPIR_CVAR_CH3_PORT_RANGE": f"{first}:{last}"}
    daemons = "OMPI_MCA_oob_tcp" if _is_before_5(mpi) else "PRTE_MCA_oob_tcp"
    for family in ("v4", "v6"):
        settings[f"{daemons}_dynamic_ip{family}_ports"] = f"{for_launcher[0]}-{for_launcher[-1]}"
        settings[f"OMPI_MCA_btl_tcp_port_min_{family}"] = str(first)
        settings[f"OMPI_MCA_btl_tcp_port_range_{family}"] = str(last - first + 1)
    return settings
