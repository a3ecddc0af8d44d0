# Sourced by the other scripts: `use_environment EXTRAS` makes .venv, installs this checkout into it, and activates it.

root="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"

use_environment() {
    local stamp="$root/.venv/installed-${1:-base}"
    [ -x "$root/.venv/bin/python" ] || "${PYTHON:-python3}" -m venv "$root/.venv"
    source "$root/.venv/bin/activate"
    if ! cmp -s "$root/pyproject.toml" "$stamp"; then
        echo "Installing into $root/.venv; the first time takes several minutes." >&2
        # First and by itself, so that NeMo does not pull in a newer torch than the one we test with.
        python -m pip install --quiet "torch==2.13.0"
        python -m pip install --quiet --editable "$root${1:+[$1]}"
        cp "$root/pyproject.toml" "$stamp"
    fi
}
