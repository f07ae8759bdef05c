mod cancellation;
mod chains;
mod custom;
mod finite;
mod local;
mod recursive;

pub(crate) fn register(suite: &mut crate::Suite) {
    let modules = [
        cancellation::register,
        chains::register,
        custom::register,
        finite::register,
        local::register,
        recursive::register,
    ];
    modules.iter().for_each(|register| register(suite));
}
