"""A wheel of the files that a library needs at run time."""

load("@python//:defs.bzl", "WHEEL_TAG")

def _wheel(ctx):
    wheel = ctx.actions.declare_file("smalti-%s-%s.whl" % (ctx.attr.version, WHEEL_TAG))
    runfiles = ctx.attr.library[DefaultInfo].default_runfiles.files.to_list()
    files = [f for f in runfiles if not f.owner.workspace_name]
    layout = {"src/smalti/" + f.short_path: f.path for f in files}
    layout |= {f.short_path: f.path for f in ctx.files.metadata}
    ctx.actions.run(
        executable = ctx.executable._build_wheel,
        arguments = [json.encode(layout), wheel.path],
        inputs = files + ctx.files.metadata,
        outputs = [wheel],
        mnemonic = "Wheel",
        use_default_shell_env = True,
    )
    return DefaultInfo(files = depset([wheel]))

wheel = rule(
    implementation = _wheel,
    attrs = {
        "library": attr.label(mandatory = True),
        "metadata": attr.label_list(allow_files = True, doc = "pyproject.toml and what it reads."),
        "version": attr.string(mandatory = True, doc = "The build fails unless it is the package's."),
        "_build_wheel": attr.label(default = "//tools:build_wheel", executable = True, cfg = "exec"),
    },
)
