//! Only CUDA and HIP store kernels. These tests store synthetic ones in the same way, so they need neither.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process, thread,
    time::Duration,
};

use cubecl_environment::persistence::{CacheOption, Namespace, Store, StoreOptions};
use dspk_ops::{Device, Runtime};

use super::{build_subprocess, is_subprocess, run_subprocess};
use crate::Suite;

const NAME: &str = "faults::cache::only_intact_kernels_are_loaded";
const KERNEL_COUNT: u8 = 6;

pub(super) fn register(suite: &mut Suite) {
    suite.add(NAME, |device| {
        if is_subprocess() { load_or_store_kernels(device) } else { only_intact_kernels_are_loaded(device) }
    });
}

fn load_or_store_kernels(device: &Device) {
    // Kernels are loaded when their runtime is first probed.
    drop(Device::open(Runtime::Cuda));
    let options = StoreOptions::new().storage(Namespace::scoped("cuda", "synthetic")).cache(CacheOption::Lazy);
    let (mut store, mut hit_count) = (Store::<u8, Vec<u8>>::new(options), 0);
    for key in 0..KERNEL_COUNT {
        let kernel = vec![key + 100; 20_000];
        match store.remove(&key) {
            Some(actual) => {
                assert!(actual == kernel);
                hit_count += 1;
            }
            None => store.insert(key, kernel).unwrap(),
        }
    }
    // Longer than the cache's scan interval.
    thread::sleep(Duration::from_millis(10));
    device.upload(&[0f32], &[1]).unwrap().wait().unwrap();
    println!("cache hits: {hit_count}.");
}

fn list_directory(directory: &Path) -> Vec<PathBuf> {
    fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()).collect()
}

fn only_intact_kernels_are_loaded(device: &Device) {
    let home = env::temp_dir().join(format!("dspk-cache-test-{}", process::id()));
    let run = || run_subprocess(build_subprocess(device, NAME).env("XDG_CACHE_HOME", &home));
    let assert_hit_count = |count: u8| {
        let stdout = run();
        assert!(stdout.contains(&format!("cache hits: {count}.")), "{stdout}");
    };
    let old_builds: Vec<_> = (0..12).map(|build| home.join(format!("dspk/{build:032}"))).collect();
    old_builds.iter().chain([&home.join("dspk/notes")]).for_each(|directory| fs::create_dir_all(directory).unwrap());
    run();
    let build_directory =
        list_directory(&home.join("dspk")).into_iter().find(|directory| !list_directory(directory).is_empty()).unwrap();
    assert!(old_builds.iter().filter(|build| build.exists()).count() == 7 && home.join("dspk/notes").exists());

    fs::remove_dir_all(&build_directory).unwrap();
    thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(run))));
    assert_hit_count(KERNEL_COUNT);

    let mutations: [fn(&mut Vec<u8>); 4] =
        [Vec::clear, |file| file.truncate(9000), |file| file[4096..8192].fill(0), |file| file[30_001] ^= 1];
    for (path, mutate) in list_directory(&build_directory).iter().zip(mutations) {
        let mut contents = fs::read(path).unwrap();
        mutate(&mut contents);
        fs::write(path, contents).unwrap();
    }
    assert_hit_count(KERNEL_COUNT - 4);
    assert_hit_count(KERNEL_COUNT);

    // Now no directory can be created, even by root.
    fs::remove_dir_all(&home).unwrap();
    fs::write(&home, "").unwrap();
    assert_hit_count(0);
    fs::remove_file(&home).unwrap();
}
