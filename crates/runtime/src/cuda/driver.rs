//! Loading the NVIDIA driver, and asking it which GPUs there are.

use std::ffi::CStr;
use std::path::Path;
use std::sync::OnceLock;

use dwell_sys::library::Library;

use super::sys;
use crate::{DeviceInfo, Engine, Error, Result};

const NAME: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };

/// Calls a driver function, and turns its status into a `Result`.
macro_rules! call {
    ($driver:expr, $name:ident($($argument:expr),* $(,)?)) => {{
        let driver: &$crate::cuda::Driver = $driver;
        driver.check(stringify!($name), (driver.api.$name)($($argument),*))
    }};
}
pub(super) use call;

pub(crate) struct Driver {
    pub(super) api: sys::Api,
    pub(super) recent: Option<sys::Recent>,
    pub(crate) version: (u32, u32),
    device_count: usize,
}

impl Driver {
    pub(crate) fn get() -> Result<&'static Self> {
        static DRIVER: OnceLock<Result<Driver>> = OnceLock::new();
        DRIVER.get_or_init(Self::load).as_ref().map_err(Error::clone)
    }

    fn load() -> Result<Self> {
        let missing = |reason| Error::DriverMissing { reason };
        let lacks = |name| missing(format!("{NAME} has no {name}"));
        let (version, api, recent) = sys::bind(&Library::open(Path::new(NAME)).map_err(missing)?);
        let mut number = 0;
        // SAFETY: the call writes one integer, and needs no initialisation.
        let status = unsafe { (version.map_err(lacks)?.cuDriverGetVersion)(&mut number) };
        let version = (number as u32 / 1000, number as u32 % 1000 / 10);
        if status != 0 {
            return Err(missing(format!("{NAME} does not give its version (CUDA error {status})")));
        } else if version < (12, 0) {
            return Err(Error::DriverTooOld { version });
        }
        let driver = Self { api: api.map_err(lacks)?, recent: recent.ok(), version, device_count: 0 };
        let mut count = 0;
        // SAFETY: 0 is the only valid flag, and the second call writes one integer.
        match unsafe { call!(&driver, cuInit(0)).and_then(|()| call!(&driver, cuDeviceGetCount(&mut count))) } {
            Ok(()) | Err(Error::Cuda { code: sys::ERROR_NO_DEVICE, .. }) => {
                Ok(Self { device_count: count as usize, ..driver })
            }
            Err(error) => Err(missing(error.to_string())),
        }
    }

    pub(super) fn check(&self, call: &'static str, code: i32) -> Result<()> {
        if code == 0 {
            return Ok(());
        }
        let mut text = std::ptr::null();
        // SAFETY: the driver stores null or a static C string, and is never unloaded.
        let text = unsafe {
            (self.api.cuGetErrorString)(code, &mut text);
            if text.is_null() { None } else { CStr::from_ptr(text).to_str().ok() }
        };
        Err(Error::Cuda { call, code, description: text.unwrap_or("unknown error") })
    }

    pub(crate) fn devices(&self) -> Result<Vec<DeviceInfo>> {
        (0..self.device_count).map(|ordinal| self.describe(self.device(ordinal)?)).collect()
    }

    pub(super) fn device(&self, ordinal: usize) -> Result<i32> {
        if ordinal >= self.device_count {
            return Err(Error::NoDevice { engine: Engine::Gpu, ordinal, count: self.device_count });
        }
        let mut device = 0;
        // SAFETY: the call writes one integer.
        unsafe { call!(self, cuDeviceGet(&mut device, ordinal as i32)) }?;
        Ok(device)
    }

    pub(super) fn attribute(&self, device: i32, attribute: i32) -> Result<u32> {
        let mut value = 0;
        // SAFETY: the call writes one integer.
        unsafe { call!(self, cuDeviceGetAttribute(&mut value, attribute, device)) }.map(|()| value as u32)
    }

    pub(super) fn describe(&self, device: i32) -> Result<DeviceInfo> {
        let attribute = |attribute| self.attribute(device, attribute);
        let (mut name, mut memory) = ([0u8; 256], 0);
        // SAFETY: the calls write at most the stated length of `name`, and one size.
        unsafe {
            call!(self, cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32, device))?;
            call!(self, cuDeviceTotalMem_v2(&mut memory, device))?;
        }
        let major = attribute(sys::DEVICE_COMPUTE_CAPABILITY_MAJOR)?;
        let [kilohertz, bits] = [sys::DEVICE_MEMORY_CLOCK_RATE, sys::DEVICE_GLOBAL_MEMORY_BUS_WIDTH]
            .map(|name| attribute(name).map_or(0, u64::from));
        Ok(DeviceInfo {
            name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into(),
            processors: attribute(sys::DEVICE_MULTIPROCESSOR_COUNT)? as usize,
            compute_capability: Some((major, attribute(sys::DEVICE_COMPUTE_CAPABILITY_MINOR)?)),
            shared_memory_per_block: attribute(sys::DEVICE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)? as usize,
            total_memory: memory as u64,
            // Data moves on both edges of the clock.
            memory_bandwidth: Some(kilohertz * 1000 * 2 * bits / 8).filter(|&bytes| bytes > 0),
            portable: None,
            watchdog: attribute(sys::DEVICE_KERNEL_EXEC_TIMEOUT)? != 0,
        })
    }
}
