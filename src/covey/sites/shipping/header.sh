#!/bin/sh
# A Python environment that covey has packed. `sh THIS_FILE ARG...` unpacks it once, and runs its Python with the ARGs.
# A gzipped tar archive follows this script. With $0 as `-`, that is on standard input, and the script in $covey_header.
covey_fail() { printf 'covey: %s %s\n' "$(uname -n)" "$*" >&2; exit 126; }

covey_check_host() {
    test "$(uname -sm)" = 'Linux @machine@' ||
        covey_fail "is $(uname -sm), and the environment was packed for Linux @machine@"
    libc=$(getconf GNU_LIBC_VERSION 2>/dev/null) ||
        covey_fail "has no GNU C library, and the environment needs glibc 2.@glibc@ or later"
    minor=${libc#*.}
    test "${minor%%.*}" -ge @glibc@ || covey_fail "has $libc, and" @glibc_reason@ "needs glibc 2.@glibc@ or later"
}

covey_unpack() (
    covey_check_host
    draft=$1.$(uname -n).$$
    trap 'rm -rf "$draft"' EXIT
    trap 'exit 143' HUP INT TERM
    # A cleaner of old temporary files takes this one no later than any other, since it is the oldest and never read.
    mkdir "$draft" && : >"$draft/complete" || covey_fail "cannot write to ${1%/*}; $covey_advice"
    case $0 in
    -) printf '%s\n' "$covey_header" && cat ;;
    *) cat <"$0" ;;
    esac >"$draft/package" || covey_fail "has no room for the environment in ${1%/*}; $covey_advice"
    test "$(wc -c <"$draft/package")" -eq @package_bytes@ || covey_fail "has got only a part of the environment"
    tail -c +@archive_start@ "$draft/package" | (cd "$draft" && tar -xozf -) ||
        covey_fail "cannot unpack the environment in ${1%/*}; $covey_advice"
    "$draft"@interpreter@ -I -S "$draft"@unpack@ "$draft" "$1" ||
        covey_fail "cannot run the environment in ${1%/*}; $covey_advice"
)

covey_advice='name another local folder in COVEY_SHIP_DIR'
covey_copies=${covey_copies:-@copies@}
case $covey_copies in
[!/]* | *[!-+,./0-9=@A-Z_a-z]*) covey_fail "cannot use $covey_copies, which is not a plain absolute path; $covey_advice" ;;
esac
mkdir -p -m 700 "$covey_copies" || covey_fail "cannot make $covey_copies; $covey_advice"
test -O "$covey_copies" && test ! -h "$covey_copies" || covey_fail "has a $covey_copies that is not yours; $covey_advice"
covey_copy=$covey_copies/@digest@
test -e "$covey_copy/complete" || covey_unpack "$covey_copy" || exit
touch "$covey_copy"
exec "$covey_copy"@python@ "$@"
