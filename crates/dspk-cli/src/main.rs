//! The `dspk` command.

fn main() {
    dspk_cli::main(std::env::args_os())
}
