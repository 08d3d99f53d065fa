//! Links the binary at a fixed address. Relocating the cluster clients' tables would otherwise cost every start of the
//! client or an agent time, and every agent memory.

fn main() {
    let setting = |name| std::env::var(name).unwrap_or_default();
    if setting("CARGO_CFG_TARGET_OS") == "linux"
        && !setting("CARGO_CFG_TARGET_FEATURE").contains("crt-static")
    {
        println!("cargo::rustc-link-arg-bins=-no-pie");
    }
    println!("cargo::rerun-if-changed=build.rs");
}
