# Turns a command's --help, laid out as clap does it, into a manual page. Set `name` and `version`.

function escaped(text,    result, i, c) {
    sub(/^ +/, "", text)
    for (i = 1; i <= length(text); i++) {
        c = substr(text, i, 1)
        result = result (c == "\\" ? "\\e" : c == "-" ? "\\-" : c == "`" ? "\\(ga" : c == "'" ? "\\(aq" : c)
    }
    return "\\&" result
}

function add(text) { body = body text "\n" }

NR == 1 {
    summary = tolower(substr($0, 1, 1)) substr($0, 2)
    sub(/\.$/, "", summary)
    add(".SH DESCRIPTION")
}
/^ *$/ { is_after_gap = 1; next }
/^Usage: / { synopsis = escaped(substr($0, 8)); is_after_gap = 0; is_usage = 1; next }
is_usage && !is_after_gap && /^ / { synopsis = synopsis "\n.br\n" escaped($0); next }
{ is_usage = 0 }
/^[A-Z][A-Za-z ]*:$/ { add(".SH " toupper(substr($0, 1, length($0) - 1))); is_after_gap = 0; next }
{
    if (/^        /) {
        # More of an item's text.
        if (is_after_gap) add(".IP")
        add(escaped($0))
    } else if (/^ / && match($0, /[^ ]  +/)) {
        add(".TP\n.B " escaped(substr($0, 1, RSTART)) "\n" escaped(substr($0, RSTART + RLENGTH)))
    } else if (/^ +[-<[]/) {
        add(".TP\n.B " escaped($0))
    } else {
        if (is_after_gap || /^ /) add(".PP")
        add(escaped($0))
    }
    is_after_gap = 0
}

END {
    printf ".TH %s 1 \"\" \"ferry %s\"\n.nh\n.ad l\n", toupper(name), version
    printf ".SH NAME\n%s \\- %s\n.SH SYNOPSIS\n%s\n%s", name, substr(escaped(summary), 3), synopsis, body
}
