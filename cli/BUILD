load("//tools:defs.bzl", "smalti_package")

smalti_package(
    name = "cli",
    test_deps = ["//:smalti"],
    visibility = ["//:__pkg__"],
    deps = [
        "//jaxlib_ext",
        "//mosaic/cpu/llvm",
        "//pallas",
        "//pallas/compat",
        "//pallas/integration",
        "//pallas/integration:switches",
        "//pallas/profile",
        "//pallas/report",
    ],
)

py_binary(
    name = "smalti",
    srcs = ["main.py"],
    main = "main.py",
    deps = ["//:smalti"],
)
