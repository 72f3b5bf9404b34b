#!/bin/sh
# SPDX-License-Identifier: LGPL-2.1-or-later
# Gives the guest of a clone an identity of its own. It is compiled into halite, and the guest agent
# runs it there, with the function to call as its first argument:
#
#   renew HOST-NAME MACHINE-ID [LAG]
#                                with the links down, and 64 random bytes in $SEED, in hexadecimal.
#                                The clock is put forward by LAG seconds, if date can do that
#   connect                      once the links are up, if renew has left work for it
#   hook NAME UUID TEMPLATE
#   check_static ADDRESS...      after a hook that was to replace these
#   inspect                      in a template; changes nothing
#
# renew.h lists the lines that it prints. Each program that it starts costs a new clone page faults
# and disk reads, so it uses the shell's builtins where it can.
exec 2>&1
LC_ALL=C
export LC_ALL

HOOK=/etc/halite/clone-hook
# What renew leaves for connect: a function and its argument on each line.
PENDING=/run/halite-clone.pending
CONFIGURED='/etc/netplan /etc/systemd/network /etc/NetworkManager/system-connections /etc/network
    /etc/sysconfig/network-scripts /etc/sysconfig/network /etc/dhcpcd.conf /etc/conf.d'
NEWLINE='
'
manager='' units='' pending='' addresses='' has_hung_up=''

has() { command -v "$1" >/dev/null; }
has_systemd() { [ -d /run/systemd/system ]; }
later() { pending="$pending$*$NEWLINE"; }

fail() {
    echo "$*"
    return 1
}

# step NAME COMMAND...
step() {
    step=$1
    shift
    if "$@"; then echo "@done $step"; else echo "@failed $step"; fi
}

# await COMMAND...: for up to half a minute.
await() {
    tries=600
    until "$@"; do
        [ $((tries -= 1)) -gt 0 ] || return
        sleep 0.05
    done
}

# The agent waits for all that holds its pipes, and takes its children with it when it is restarted.
detach() {
    if has_systemd; then
        systemd-run --quiet --no-block -p RemainAfterExit=yes -p KillMode=process "$@"
    else
        "$@" </dev/null >/dev/null 2>&1 &
    fi
}

# Sets $unit to the systemd service that a process belongs to, or to nothing.
find_unit() {
    unit=
    has_systemd || return 0
    while read -r line; do
        case $line in 0::*.service | *name=systemd:*.service) unit=${line##*/} ;; esac
    done <"/proc/$1/cgroup"
}

# Sets $manager and $dhcp_clients, and puts what has read the old identity into $units.
find_daemons() {
    manager='' dhcp_clients=''
    for process in /proc/[0-9]*; do
        { read -r program <"$process/comm"; } 2>/dev/null || continue
        case $program in
        systemd-network | NetworkManager | wickedd | dhclient | dhcpcd | udhcpc) ;;
        *) continue ;;
        esac
        # shellcheck disable=SC3013 # Every shell has -ef. This passes over containers.
        [ "$process/ns/net" -ef /proc/self/ns/net ] || continue
        find_unit "${process#/proc/}"
        case $program:$unit in
        systemd-network:systemd-networkd.service | NetworkManager:?* | wickedd:?* | dhcpcd:dhcpcd.service)
            manager=$program units="$units $unit"
            # It would configure the new interfaces, only to be restarted.
            [ "$program" != systemd-network ] || kill -STOP "${process#/proc/}"
            ;;
        dh*:* | udhcpc:*) dhcp_clients="$dhcp_clients ${process#/proc/}" ;;
        esac
    done
}

# Entropy

check_reseeding() {
    has perl || has python3 || fail 'reseeding the kernel takes perl or python3; install one'
}

# RNDADDENTROPY, then RNDRESEEDCRNG. Bytes that are merely written wait for the next reseed.
# shellcheck disable=SC2016 # These are perl's variables.
reseed() {
    check_reseeding || return
    if has perl; then
        SEED=$SEED perl -e '$pool = pack("iiH*", 512, 64, $ENV{SEED});
            open(F, ">/dev/urandom") && ioctl(F, 0x40085203, $pool) && ioctl(F, 0x5207, 0)
            or die "$!\n"'
    else
        SEED=$SEED python3 -IS -c 'import fcntl, os, struct
random = open("/dev/urandom", "w")
fcntl.ioctl(random, 0x40085203, struct.pack("ii", 512, 64) + bytes.fromhex(os.environ["SEED"]))
fcntl.ioctl(random, 0x5207)'
    fi
}

# Names

# At each boot cloud-init reads the template's seed again, which may name its host name and MACs.
restrain_cloud_init() {
    [ ! -d /etc/cloud/cloud.cfg.d ] || printf '%s\n' \
        '# Written by halite clone: the data source describes the template, and not this clone.' \
        'preserve_hostname: true' 'network: {config: disabled}' \
        >/etc/cloud/cloud.cfg.d/99_halite_clone.cfg
}

rename_host() {
    read -r old </proc/sys/kernel/hostname
    echo "$1" >/proc/sys/kernel/hostname && echo "$1" >/etc/hostname && restrain_cloud_init || return
    [ -f /etc/hosts ] || return 0
    case ${old%%.*} in '' | localhost | *[!A-Za-z0-9_-]*) return ;; esac
    # If cloud-init writes the file, a comment names what from.
    source=
    while read -r line; do
        case $line in
        \#*/etc/cloud/templates/hosts.*.tmpl) source=/etc/cloud/${line##*/etc/cloud/} ;;
        [!#]*) break ;;
        esac
    done </etc/hosts
    [ -f "$source" ] || source=
    old="(${old%%.*}|[{][{] *(fqdn|hostname) *[}][}])"
    sed -i -E -e :again -e "/^(127\\.|::1)/ s/([[:space:]])$old([[:space:].]|\$)/\\1\\n\\4/" \
        -e 't again' -e "s/\\n/$1/g" /etc/hosts ${source:+"$source"}
}

set_machine_id() {
    echo "$1" >/etc/machine-id || return
    dbus=/var/lib/dbus/machine-id
    [ -L $dbus ] || [ ! -f $dbus ] || echo "$1" >$dbus
}

# It would go on writing under the old id, where journalctl no longer looks. That is not worth
# keeping the network waiting, unless a hook is about to start the guest's work.
restart_journald() {
    has_systemd || return 0
    if [ -e $HOOK ]; then
        systemctl restart systemd-journald.service
    else
        { sleep 3 && systemctl restart systemd-journald.service; } >/dev/null 2>&1 &
    fi
}

# SSH

# make_key TYPE:PATH [PREFIX...]
make_key() {
    key=$1
    shift
    "$@" ssh-keygen -q -t "${key%%:*}" -N '' -C host -f "${key#*:}" </dev/null
}

make_key_slowly() { make_key "$1" detach nice -n 19; }

# Before OpenSSH 9.8, which brought sshd-session, it does so for each connection, unless it has -r.
rereads_keys() {
    read -r line <"/proc/$1/cmdline"
    case ${line%%\[listener*} in *-*r*) return 1 ;; esac
    grep -qF sshd-session "/proc/$1/exe"
    [ $? = 1 ]
}

# SIGHUP has it run itself again, but it would lose a socket that it has from systemd.
restart_sshd() {
    { read -r pid </run/sshd.pid; } 2>/dev/null && [ -d "/proc/$pid" ] || return 0
    ! rereads_keys "$pid" || return 0
    find_unit "$pid"
    if [ -n "$unit" ] && [ -L "/etc/systemd/system/sockets.target.wants/${unit%.*}.socket" ]; then
        units="$units $unit"
    else
        : >/run/sshd.pid && kill -HUP "$pid" && has_hung_up=yes
    fi
}

# An RSA key takes a hundred times as long as the others. If sshd can start without, it comes later.
replace_ssh_keys() {
    [ -d /etc/ssh ] || return 0
    quick='' slow='' seen=' '
    # shellcheck disable=SC2046 # sshd_config's paths are words.
    set -- /etc/ssh/ssh_host_*key $(sed -n 's/^[[:space:]]*HostKey[[:space:]=][[:space:]]*//Ip' \
        /etc/ssh/sshd_config /etc/ssh/sshd_config.d/*.conf 2>/dev/null)
    for key; do
        [ -f "$key" ] || continue
        case $seen in *" $key "*) continue ;; esac
        seen="$seen$key "
        { read -r type _ <"$key.pub"; } 2>/dev/null || type=$(ssh-keygen -y -f "$key") || return
        case $type in
        ssh-ed25519*) quick="$quick ed25519:$key" ;;
        ecdsa-*) quick="$quick ecdsa:$key" ;;
        ssh-rsa*) slow="$slow rsa:$key" ;;
        esac
        set -- "$@" "$key.pub" "$key-cert.pub"
    done
    [ "$seen" != ' ' ] || return 0
    rm -f "$@" || return
    [ -n "$quick" ] || quick=$slow slow=
    for key in $quick; do make_key "$key" || return; done
    for key in $slow; do later make_key_slowly "$key"; done
    restart_sshd
}

# Network

# Sets $nics to the folders of the Ethernet devices in sysfs.
find_nics() {
    nics=
    for nic in /sys/class/net/*; do
        [ -e "$nic/device/driver" ] && read -r type <"$nic/type" && [ "$type" = 1 ] &&
            nics="$nics $nic"
    done
    return 0
}

# systemd-networkd has dropped the addresses with the carrier, so its files have to tell.
ask_networkd() {
    file='' required=''
    [ -f "/run/systemd/netif/links/$1" ] || return 0
    while IFS='=' read -r key value; do
        case $key in
        NETWORK_FILE) file=$value ;;
        REQUIRED_FOR_ONLINE) required=$value ;;
        esac
    done <"/run/systemd/netif/links/$1"
    [ -f "$file" ] || return 0
    for file in "$file" "/etc/systemd/network/${file##*/}.d"/*.conf; do
        [ -f "$file" ] || continue
        while IFS='= ' read -r key value; do
            [ "$key" != Address ] || addresses="$addresses ${value%/*}"
            [ "$required" != no ] || [ "$nics" = " $nic" ] || continue
            case $key=$value in
            DHCP=yes | DHCP=true | DHCP=ipv4 | Address=*.*) family=4 ;;
            DHCP=ipv6 | Address=*:*) family=${family:-6} ;;
            esac
        done <"$file"
    done
}

# NetworkManager drops them a few seconds later. Left to itself, it runs DHCP.
ask_network_manager() {
    [ "$manager" = NetworkManager ] && [ -z "$family" ] || return 0
    [ "$nics" != " $nic" ] || family=4
    read -r mac <"$nic/address"
    for file in /etc/NetworkManager/system-connections/*; do
        grep -qsixE "interface-name=$1|mac-address=$mac" "$file" || continue
        while IFS='=/' read -r key value _; do
            case $key in address[0-9]*) addresses="$addresses $value" ;; esac
        done <"$file"
    done
}

# For $nic, with the bridge, bond or VLANs on it: sets $links to their names, and $family to the IP
# version that they are to have an address of, if any. Adds what they have now to $addresses.
survey_nic() {
    family='' links=''
    for link in "$nic" "$nic"/upper_*; do
        [ -e "$link" ] || continue
        read -r index <"$link/ifindex"
        name=${link##*/}
        name=${name#upper_}
        links="$links $name"
        while read -r owner _ version address _; do
            [ "$owner" = "$index:" ] || continue
            addresses="$addresses ${address%/*}"
            if [ "$version" = inet ]; then family=4; else family=${family:-6}; fi
        done <<END
$listing
END
        ask_networkd "$index"
        ask_network_manager "$name"
        for lease in /var/lib/NetworkManager/*-"$name.lease" "/var/lib/dhcpcd/$name.lease"; do
            [ -n "$family" ] || [ ! -f "$lease" ] || family=4
        done
    done
}

check_static() {
    for address; do
        pattern="^([^#]*[^0-9a-f.:#])?$address([^0-9a-f.:]|\$)"
        # shellcheck disable=SC2086 # A list.
        if file=$(grep -rlsE "$pattern" $CONFIGURED) || [ -n "$file" ]; then
            echo "@static $address ${file%%"$NEWLINE"*}"
        fi
    done
}

# A driver reads its NIC's address when it is bound. The old interface takes its addresses, routes
# and neighbours with it, and udev and the network's manager see a new one, as they do at boot.
rebind() {
    read -r old <"$nic/address" || return
    [ ! -f "$nic/bonding_slave/perm_hwaddr" ] || read -r old <"$nic/bonding_slave/perm_hwaddr"
    master=
    [ ! -e "$nic/master" ] || { cd -P "$nic/master" && master=${PWD##*/}; }
    cd -P "$nic/device" && device=$PWD && cd -P driver && driver=$PWD && cd / &&
        printf %s "${device##*/}" >"$driver/unbind" && printf %s "${device##*/}" >"$driver/bind" ||
        return
    set -- "$device"/net/*
    read -r mac <"$1/address" || return
    [ -z "$master" ] || { ip address flush dev "$master" && ip link set "$master" address "$mac"; } ||
        return
    old_macs="$old_macs${old_macs:+$NEWLINE}$old" edits="${edits}s/$old/$mac/Ig;"
    rules="${rules}SUBSYSTEM==\"net\", ACTION==\"add\", DRIVERS==\"?*\", ATTR{address}==\"$mac\", \
NAME=\"${nic##*/}\"$NEWLINE"
    echo "@nic $mac ${family:-0}"
}

# Leaves word for connect where no manager will see to the new interface.
plan_client() {
    is_planned=$manager
    for name in $links; do
        [ -s "/run/network/ifstate.$name" ] || continue
        # Now ifdown, which udev may call, has nothing to do, and ifup has.
        : >"/run/network/ifstate.$name"
        later start_ifup "$name"
        is_planned=yes
    done
    [ -n "$is_planned" ] || [ -z "$family" ] || later start_dhcp_client "${nic##*/}"
}

# Some clients keep their DUID with their leases. NetworkManager derives it, and its IPv6 addresses,
# from a key.
forget_leases() {
    rm -f /var/lib/dhcp/dhclient*.leases /var/lib/dhclient/*.lease* /run/dhclient*.pid \
        /var/lib/NetworkManager/*.lease /var/lib/NetworkManager/secret_key \
        /var/lib/dhcpcd/*.lease* /var/lib/wicked/lease-* /var/lib/wicked/duid.xml || return
    [ -d /var/lib/dhcpcd ] || return 0
    # Left to itself, dhcpcd would take the SMBIOS UUID, which is the template's until QEMU ends.
    rm -f /var/lib/dhcpcd/secret && echo "0004$1" | sed 's/../&:/g; s/:$//' >/var/lib/dhcpcd/duid
}

# Also in what netplan has generated, which spares running it.
rewrite_macs() {
    # shellcheck disable=SC2086 # A list.
    files=$(grep -rlsiF "$old_macs" $CONFIGURED /etc/udev/rules.d /etc/dhcp /run/systemd/network \
        /run/udev/rules.d /run/NetworkManager/system-connections)
    # shellcheck disable=SC2086 # A list of lines.
    [ -z "$files" ] || (IFS=$NEWLINE && set -f && exec sed -i "$edits" $files)
}

rebind_all() {
    old_macs='' edits='' rules=''
    for nic in $nics; do
        survey_nic
        plan_client
        rebind || return
    done
    rewrite_macs || return
    # The interfaces keep their names, which cloud-init may have given them by their MACs.
    [ ! -d /etc/udev/rules.d ] || printf %s "$rules" >/etc/udev/rules.d/70-halite-clone.rules
}

# A NIC without a driver will be found with its new address.
report_unused_nics() {
    for device in /sys/bus/pci/devices/*/class /sys/bus/virtio/devices/*/device; do
        if [ ! -f "$device" ] || [ -e "${device%/*}/driver" ]; then continue; fi
        read -r class <"$device"
        case $class in 0x020000 | 0x0001) echo @unused ;; esac
    done
}

renew_nics() {
    report_unused_nics
    find_nics
    [ -n "$nics" ] || return 0
    find_daemons
    listing=$(ip -o address show scope global) || return
    # A client that is killed does not release its lease, which is the template's.
    # shellcheck disable=SC2086 # A list.
    [ -z "$dhcp_clients" ] || kill -KILL $dhcp_clients 2>/dev/null
    if [ -S /run/udev/control ]; then
        # udev names an interface by rules that may have its MAC in them.
        udevadm control --stop-exec-queue || return
        rebind_all
        status=$?
        udevadm control --reload --start-exec-queue && [ $status = 0 ] || return
    else
        rebind_all || return
    fi
    forget_leases "$1" || return
    # shellcheck disable=SC2086 # A list.
    check_static $addresses
}

has_carrier() {
    { read -r carrier <"/sys/class/net/$1/carrier"; } 2>/dev/null && [ "$carrier" = 1 ]
}

# A client whose first request is lost waits for seconds.
raise() {
    await test -e "/sys/class/net/$1" || fail "the interface $1 has not come back" || return
    ip link set "$1" up && { await has_carrier "$1" || :; }
}

start_ifup() {
    [ ! -e "/sys/class/net/$1/device" ] || raise "$1" || return
    detach ifup "$1"
}

start_dhcp_client() {
    raise "$1" || return
    if has dhcpcd; then
        detach dhcpcd -b "$1"
    elif has dhclient; then
        detach dhclient "$1"
    elif has udhcpc; then
        detach udhcpc -b -t 10 -i "$1"
    else
        fail "nothing configures $1; install a DHCP client"
    fi
}

# All that systemd-networkd needs is running, and what is bound to it only waits for the network.
# shellcheck disable=SC2086 # A list.
restart_services() {
    mode=replace
    [ "$units" != ' systemd-networkd.service' ] || mode=ignore-dependencies
    [ -z "$units" ] || systemctl restart --job-mode=$mode $units || return
    [ -z "$has_hung_up" ] || await test -s /run/sshd.pid || fail 'sshd has not come back' || return
    restart_journald
}

report_hook() { [ ! -e $HOOK ] || echo @hook; }

# What the host calls

# Entropy comes before all that is made at random, and the names before anything that reads them.
renew() {
    step entropy reseed
    step hostname rename_host "$1"
    step machine-id set_machine_id "$2"
    step ssh-keys replace_ssh_keys
    step mac renew_nics "$2"
    restart_services || echo '@failed services'
    [ -z "$3" ] || date -s "$3 seconds" >/dev/null 2>&1
    # Or a clone that loses power would boot with its template's identity.
    sync
    [ -z "$pending" ] || { printf %s "$pending" >$PENDING && echo @pending; }
    report_hook
}

connect() {
    [ ! -S /run/udev/control ] || udevadm settle --timeout=30
    while read -r function argument; do
        "$function" "$argument" </dev/null && continue
        case $function in
        make_key*) echo '@failed ssh-keys' ;;
        *) echo '@failed lease' ;;
        esac
    done <$PENDING
}

# Through a file, since the agent would wait for any daemon that the hook leaves its output to.
run_hook() {
    log=/run/halite-clone-hook.log
    $HOOK "$@" </dev/null >$log 2>&1 || fail "it exited with $?: $(tail -n 1 $log)"
}

hook() { step hook run_hook "$@"; }

inspect() {
    step entropy check_reseeding
    find_nics
    listing=$(ip -o address show scope global)
    for nic in $nics; do survey_nic; done
    # shellcheck disable=SC2086 # A list.
    check_static $addresses
    report_hook
}

"$@" </dev/null || :
