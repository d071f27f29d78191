//! Which addresses a client may have the server connect to.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::{IpNet, Ipv4Net, Ipv6Net};

const fn v4(address: [u8; 4], prefix: u8) -> Ipv4Net {
    Ipv4Net::new_assert(Ipv4Addr::from_octets(address), prefix)
}

const fn v6(first: u16, second: u16, prefix: u8) -> Ipv6Net {
    Ipv6Net::new_assert(Ipv6Addr::new(first, second, 0, 0, 0, 0, 0, 0), prefix)
}

/// IANA's special-purpose blocks, multicast, and the address at which Azure's hosts serve their guests.
const RESERVED_V4: [Ipv4Net; 15] = [
    v4([0, 0, 0, 0], 8),
    v4([10, 0, 0, 0], 8),
    v4([100, 64, 0, 0], 10),
    v4([127, 0, 0, 0], 8),
    v4([168, 63, 129, 16], 32),
    v4([169, 254, 0, 0], 16),
    v4([172, 16, 0, 0], 12),
    v4([192, 0, 0, 0], 24),
    v4([192, 0, 2, 0], 24),
    v4([192, 88, 99, 0], 24),
    v4([192, 168, 0, 0], 16),
    v4([198, 18, 0, 0], 15),
    v4([198, 51, 100, 0], 24),
    v4([203, 0, 113, 0], 24),
    v4([224, 0, 0, 0], 3),
];
const GLOBAL_V6: Ipv6Net = v6(0x2000, 0, 3);
/// Within that: Teredo and other protocols, documentation, 6to4, and documentation again.
const RESERVED_V6: [Ipv6Net; 4] = [v6(0x2001, 0, 23), v6(0x2001, 0xdb8, 32), v6(0x2002, 0, 16), v6(0x3fff, 0, 20)];
const NAT64: Ipv6Net = v6(0x64, 0xff9b, 96);

/// Public addresses, and those in the `allowed` networks. An IPv6 address that carries an IPv4 one is judged as that.
pub fn is_reachable(address: IpAddr, allowed: &[IpNet]) -> bool {
    let address = match address.to_canonical() {
        IpAddr::V6(address) if NAT64.contains(&address) => Ipv4Addr::from_bits(address.to_bits() as u32).into(),
        address => address,
    };
    let is_public = match &address {
        IpAddr::V4(address) => !RESERVED_V4.iter().any(|block| block.contains(address)),
        IpAddr::V6(address) => GLOBAL_V6.contains(address) && !RESERVED_V6.iter().any(|block| block.contains(address)),
    };
    is_public || allowed.iter().any(|network| network.contains(&address))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reachable<'a>(addresses: &'a str, allowed: &[IpNet]) -> Vec<&'a str> {
        addresses.split_whitespace().filter(|text| is_reachable(text.parse().unwrap(), allowed)).collect()
    }

    #[test]
    fn only_public_addresses_are_reachable() {
        let private = "0.0.0.0 10.255.255.255 100.64.0.0 100.127.255.255 127.0.0.1 127.9.9.9 169.254.169.254
            168.63.129.16 172.16.0.0 172.31.255.255 192.0.0.192 192.168.1.1 198.19.0.1 224.0.0.1 240.0.0.1 255.255.255.255
            :: ::1 ::10.0.0.1 ::ffff:127.0.0.1 64:ff9b::169.254.169.254 64:ff9b:1::1 2001::1 2001:db8::1 2002:7f00:1::
            fc00::1 fd00:ec2::254 fe80::1 fec0::1 ff02::1";
        assert_eq!(reachable(private, &[]), [""; 0]);
        let public =
            "1.1.1.1 9.255.255.255 11.0.0.0 100.63.255.255 100.128.0.0 172.15.255.255 172.32.0.0 223.255.255.255
            ::ffff:8.8.8.8 64:ff9b::8.8.8.8 2001:4860:4860::8888 2606:4700::1111";
        assert_eq!(reachable(public, &[]), Vec::from_iter(public.split_whitespace()));
    }

    #[test]
    fn an_allowed_network_opens_nothing_else() {
        let found = reachable("10.1.2.3 ::ffff:10.1.2.3 10.2.0.0 127.0.0.1", &["10.1.0.0/16".parse().unwrap()]);
        assert_eq!(found, ["10.1.2.3", "::ffff:10.1.2.3"]);
    }
}
