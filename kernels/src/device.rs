//! Choosing a back end by name.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

#[cfg(gpu)]
use crate::gpu;
use crate::{Backend, Isa, Ranks, Reference};

#[derive(Clone, Copy)]
pub enum Device {
    #[cfg(feature = "cuda")]
    Cuda,
    #[cfg(feature = "metal")]
    Metal,
    Cpu(Isa),
    /// The reference operations, on the CPU.
    Reference,
    /// A GPU's kernels on the CPU, with their threads in one order or the other.
    #[cfg(feature = "emulator")]
    Emulated {
        chip: gpu::Chip,
        backwards: bool,
    },
}

impl Device {
    /// Every device that this build can use on this machine, fastest first.
    pub fn available() -> impl Iterator<Item = Self> {
        let devices = Isa::available().map(Self::Cpu).chain([Self::Reference]);
        #[cfg(feature = "cuda")]
        let devices = gpu::Nvidia::is_present().then_some(Self::Cuda).into_iter().chain(devices);
        #[cfg(feature = "metal")]
        let devices = gpu::Apple::is_present().then_some(Self::Metal).into_iter().chain(devices);
        #[cfg(feature = "emulator")]
        let devices = devices.chain(
            [false, true]
                .into_iter()
                .flat_map(|backwards| gpu::Chip::ALL.map(|chip| Self::Emulated { chip, backwards })),
        );
        devices
    }

    pub fn cpu() -> Self {
        Self::Cpu(Isa::best())
    }

    pub fn open(self, threads: usize) -> candle_core::Result<Arc<dyn Backend>> {
        self.open_within(threads, usize::MAX)
    }

    /// So many GPUs, or back ends that have an equal share of the threads.
    pub fn open_ranks(self, count: usize, threads: usize) -> candle_core::Result<Ranks> {
        match self {
            #[cfg(feature = "cuda")]
            Self::Cuda => gpu::Gpu::open_ranks(gpu::Nvidia::open_linked(count)?, crate::Alarm::default()),
            #[cfg(feature = "emulator")]
            Self::Emulated { chip: chip @ (gpu::Chip::Ampere | gpu::Chip::Hopper), backwards } => {
                let (emulator, alarm) = (|_| gpu::Emulator::new(chip, backwards), crate::Alarm::default());
                gpu::Gpu::open_ranks(gpu::Linked::group((0..count).map(emulator), &alarm), alarm)
            }
            Self::Cpu(_) | Self::Reference => {
                (0..count).map(|_| self.open((threads / count).max(1))).collect::<Result<_, _>>().map(Ranks::on_host)
            }
            #[cfg(any(feature = "metal", feature = "emulator"))]
            _ => candle_core::bail!("the {self} device can't be split into ranks"),
        }
    }

    /// A GPU plans as if it had at most this many `multiprocessors`.
    #[cfg_attr(not(gpu), expect(unused_variables))]
    pub(crate) fn open_within(self, threads: usize, multiprocessors: usize) -> candle_core::Result<Arc<dyn Backend>> {
        match self {
            #[cfg(feature = "cuda")]
            Self::Cuda => gpu::Gpu::open(gpu::Nvidia::open()?, multiprocessors),
            #[cfg(feature = "metal")]
            Self::Metal => gpu::Gpu::open(gpu::Apple::open()?, multiprocessors),
            #[cfg(feature = "emulator")]
            Self::Emulated { chip, backwards } => gpu::Gpu::open(gpu::Emulator::new(chip, backwards), multiprocessors),
            Self::Cpu(isa) => isa.backend(threads),
            Self::Reference => Ok(Arc::new(Reference::new(candle_core::Device::Cpu))),
        }
    }
}

impl Default for Device {
    fn default() -> Self {
        Self::available().next().unwrap_or_else(Self::cpu)
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            #[cfg(feature = "cuda")]
            Self::Cuda => f.write_str("cuda"),
            #[cfg(feature = "metal")]
            Self::Metal => f.write_str("metal"),
            #[cfg(feature = "emulator")]
            Self::Emulated { chip, backwards } => {
                let kind = match chip {
                    gpu::Chip::Ampere => "cuda",
                    gpu::Chip::Hopper => "hopper",
                    gpu::Chip::Apple => "metal",
                };
                write!(f, "{kind}-emulated{}", if *backwards { "-backwards" } else { "" })
            }
            Self::Cpu(isa) => write!(f, "cpu-{}", isa.name()),
            Self::Reference => f.write_str("reference"),
        }
    }
}

impl FromStr for Device {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name {
            "auto" => return Ok(Self::default()),
            "cpu" => return Ok(Self::cpu()),
            #[cfg(feature = "cuda")]
            "cuda" => return Ok(Self::Cuda),
            #[cfg(feature = "metal")]
            "metal" => return Ok(Self::Metal),
            _ if ["cuda", "metal"].contains(&name) => {
                return Err(format!("this build lacks it: build with `--features {name}`, or pass --device cpu"));
            }
            _ => {}
        }
        Self::available().find(|device| device.to_string() == name).ok_or_else(|| {
            let names: Vec<_> = Self::available().map(|device| device.to_string()).collect();
            format!("this build has no `{name}` device on this machine; it has auto, cpu, {}", names.join(", "))
        })
    }
}
