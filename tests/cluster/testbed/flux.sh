#!/bin/bash
# Starts a broker of the Flux that is installed under $1 on this host of the test bed. That of head leads, and has no cores.
# A node has 2 cores, which the machine must have too, since the instance of each job checks them.
set -eu
export PATH=$1/bin:$PATH
mkdir -p /run/flux
[[ -e /run/testbed/flux.cert ]] || flux keygen /run/testbed/flux.cert
cat >/run/flux/system.toml <<END
[bootstrap]
curve_cert = "/run/testbed/flux.cert"
default_port = 8050
default_bind = "tcp://eth0:%p"
default_connect = "tcp://%h:%p"
hosts = [{host = "head"}, {host = "n[1-4]"}]
[resource]
exclude = "head"
config = [{hosts = "head,n[1-4]", cores = "0-1"}]
END
setsid flux broker --config-path=/run/flux -Srundir=/run/flux -Sbroker.rc2_none=1 -Sbroker.quorum=1 \
    </dev/null &>"/run/testbed/log/$HOSTNAME-flux.log" &
