: >empty.sh; echo 'echo hello' >bare.sh; printf '#!/bin/sh\r\necho hello\r\n' >dos.sh
for file in empty.sh bare.sh dos.sh absent.sh; do status sbatch $file; done
status sbatch --wrap true bare.sh; rm dos.sh
