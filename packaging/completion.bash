# shellcheck shell=bash
# SPDX-License-Identifier: LGPL-2.1-or-later
# Bash completion for halite. Commands and options come from --help, so they cannot fall behind.

# Offers the lines of standard input that start with $1. Unlike compgen -W, it expands nothing.
_halite_offer() {
    local word
    while IFS= read -r word; do
        if [[ -n $word && $word == "$1"* ]]; then
            printf -v word %q "$word"
            COMPREPLY+=("$word")
        fi
    done
}

# Leaves the word to readline's own completion of file names.
_halite_files() { compopt -o default 2>/dev/null; }

_halite_value() {
    local command=$1 option=$2 word=$3
    case $command:$option in
    *:-c | *:--connect) ;;
    *:--codec) _halite_offer "$word" < <(printf '%s\n' auto lz4 zlib zstd none) ;;
    enable:--restore) _halite_offer "$word" < <(printf '%s\n' auto lazy eager) ;;
    enable:--unpack) _halite_offer "$word" < <(printf '%s\n' auto on-demand) ;;
    convert:--to) _halite_offer "$word" < <(printf '%s\n' halite qemu raw) ;;
    convert:--order) _halite_offer "$word" < <(printf '%s\n' access virtual physical random) ;;
    park:--after) _halite_offer "$word" <<<never ;;
    park:--port) _halite_offer "$word" <<<any ;;
    park:--address) _halite_offer "$word" <<<auto ;;
    *:--disks) _halite_offer "$word" < <(printf '%s\n' auto lazy pull) ;;
    *:--overlay-dir | *:--disk-dir) compopt -o dirnames 2>/dev/null ;;
    *:--name | *:--count | *:--description | *:--skip-disk | *:--keep-*) ;;
    *:--remote-keep-* | *:--every | *:--at | *:--verify | *:--share | *:--bwlimit | *:--as) ;;
    *:--*-ms | *:--*-size | *:--level | *:--address | *:--release-hold) ;;
    *) _halite_files ;;
    esac
}

_halite() {
    local program=$1 word=$2 command=${COMP_WORDS[1]} help valued i option='' operands=0
    local words=() connect=()
    COMPREPLY=()
    if ((COMP_CWORD == 1)); then
        _halite_offer "$word" < <(
            "$program" --help | sed -n 's/^  \([a-z][a-z-]*\) .*/\1/p'
            printf '%s\n' --help --version
        )
        return
    fi
    help=$("$program" "$command" --help 2>/dev/null) || return
    valued=$(sed -n 's/^ \+\(\(-.\), \)\?\(--[a-z-]\+\)[ =][^ -].*/ \2 \3 /p' <<<"$help")

    # Bash splits words at = and :, which would tear a URI apart.
    read -ra words <<<"${COMP_LINE:0:COMP_POINT}x"
    for ((i = 2; i < ${#words[@]} - 1; i++)); do
        if [[ $option == -c || $option == --connect ]]; then
            connect=(--connect "${words[i]}")
        elif [[ ${words[i]} == --connect=* ]]; then
            connect=("${words[i]}")
        elif [[ -z $option && ${words[i]} != -?* ]]; then
            ((++operands))
        fi
        option=
        [[ $valued != *" ${words[i]} "* ]] || option=${words[i]}
    done
    [[ ${words[-1]} != --*=* ]] || option=${words[-1]%%=*}

    if [[ -n $option ]]; then
        _halite_value "$command" "$option" "$word"
    elif [[ $word == -* ]]; then
        _halite_offer "$word" < <(grep -E '^ +-' <<<"$help" | grep -oE -- '--[a-z][a-z-]*' | sort -u)
    else
        [[ $command != clone || " ${words[*]} " != *' --live '* ]] || command=trace
        case $command:$operands in
        enable:0 | disable:0 | doctor:0 | checkpoint:0 | list:0 | prune:0 | park:0 | wake:0 | schedule:0)
            _halite_offer "$word" < <(virsh "${connect[@]}" list --name --all 2>/dev/null)
            ;;
        trace:0 | save:0 | recover:0 | status:*)
            _halite_offer "$word" < <(virsh "${connect[@]}" list --name 2>/dev/null)
            ;;
        enable:* | disable:* | doctor:* | trace:* | list:* | prune:* | delete:* | rename:* | serve:*) ;;
        park:* | wake:* | schedule:* | export-disk:1) ;;
        *) _halite_files ;;
        esac
    fi
}

complete -F _halite halite
