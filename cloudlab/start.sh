#!/usr/bin/env bash
# Makes a CloudLab node an agent of its experiment's mesh. profile.py has root run it at every boot.
# DESTDIR moves everything that it writes under another root.
set -euo pipefail

fail() {
    echo "start.sh: $*" >&2
    exit 1
}

[[ $* =~ ^([1-9][0-9]*\ ){4}(decentralized|centralized|random)$ && $# -eq 5 ]] ||
    fail "usage: start.sh SITE NODE SITES NODES_PER_SITE decentralized|centralized|random"
site=$1 node=$2 sites=$3 nodes_per_site=$4 overlay=$5

repository=$(cd "$(dirname "$0")/.." && pwd)
root=${DESTDIR:-}
venv=$root/opt/bagflow
config=$root/etc/bagflow
state=$root/var/lib/bagflow
port=7420
address=10.10.$site.$node

# Tasks run as the experiment's creator, so they can use that person's files.
find_user() {
    user=$(geni-get user_urn) || fail "geni-get cannot name the experiment's creator"
    user=${user##*+}
    id -u -- "$user" >/dev/null || fail "the experiment's creator, '$user', has no account here"
}

# The portal makes one private key for each experiment, and gives it to every node in every cluster.
write_key() {
    local secret
    secret=$(geni-get key | sed -n '/BEGIN.*PRIVATE KEY/,/END.*PRIVATE KEY/p' | tr -d '[:space:]') || true
    # The hash of an error message would be a key that anyone knows.
    [[ $secret == *END*PRIVATEKEY* ]] || fail "geni-get gave no private key"
    install -d "$config"
    printf 'bagflow mesh key\n%s' "$secret" | sha256sum | cut -d' ' -f1 |
        install -m 600 -o "$user" /dev/stdin "$config/mesh.key"
}

route_between_sites() {
    local other
    if ((nodes_per_site == 1)); then
        ip address replace "$address/32" dev lo # such a site has no LAN
    fi
    [[ -n $(ip -oneline address show to "$address") ]] || fail "no interface has the experiment address $address"
    if ((node == 1 && sites > 1)); then
        echo 1 >/proc/sys/net/ipv4/ip_forward
    fi
    for ((other = 1; other <= sites; other++)); do
        if ((other == site)); then
            continue
        elif ((node == 1)); then
            local link=$((site < other ? 10 * site + other : 10 * other + site))
            ip route replace "10.10.$other.0/24" via "10.20.$link.$other" src "$address"
        else
            ip route replace "10.10.$other.0/24" via "10.10.$site.1"
        fi
    done
}

install_bagflow() {
    [[ -e $venv/installed ]] && return
    if ! python3 -c 'import ensurepip' 2>/dev/null; then
        apt-get -o DPkg::Lock::Timeout=300 update
        DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=300 install --yes python3-venv
    fi
    python3 -m venv "$venv"
    "$venv/bin/pip" install --quiet "$repository"
    touch "$venv/installed"
}

write_settings() {
    local seeds=""
    ((node == 1)) || seeds+="\"10.10.$site.1:$port\", "
    ((site == 1)) || seeds+="\"10.10.1.1:$port\""
    install -d -m 700 -o "$user" "$state"
    # It listens on the experiment network only: CloudLab forbids experiments' traffic on the control network.
    cat >"$config/agent.toml" <<END
name = "site$site-node$node"
listen = "$address:$port"
join = [$seeds]
overlay = "$overlay"
label = ["site=site$site"]
key-file = "$config/mesh.key"
state-dir = "$state"
END
    install -D -m 755 /dev/stdin "$root/usr/local/bin/bagflow" <<END
#!/bin/sh
export BAGFLOW_CONNECT="\${BAGFLOW_CONNECT-$address:$port}" BAGFLOW_KEY_FILE="\${BAGFLOW_KEY_FILE-$config/mesh.key}"
exec "$venv/bin/bagflow" "\$@"
END
}

# The unit is not enabled: its routes come from this script, which starts it again at the next boot.
start_agent() {
    sed -e "s|@USER@|$user|" -e "s|@ROOT@|$root|g" "$repository/cloudlab/bagflow.service" |
        install -D -m 644 /dev/stdin "$root/etc/systemd/system/bagflow.service"
    systemctl daemon-reload
    systemctl restart bagflow.service
}

umask 022
find_user
write_key
route_between_sites
install_bagflow
write_settings
start_agent
echo "bagflow agent site$site-node$node is starting on $address:$port"
